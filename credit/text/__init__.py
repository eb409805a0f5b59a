"""Between text and token ids: prompts, character offsets, words and sentences, and annotations."""
