"""The types that everything else speaks in: rollouts, signals, stages, chains, credit and objectives."""
