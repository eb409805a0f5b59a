"""Ground-truth credit: exact for a reward that is a finite automaton, and by Monte Carlo for any other."""
