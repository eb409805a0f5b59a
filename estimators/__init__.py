"""The built-in stages. Each is also known by its name in strings: `Tempo()` is "tempo"."""

from credit.estimators.entropy_forks import EntropyForks
from credit.estimators.group import GRPO, RLOO, DrGRPO
from credit.estimators.kl import KLPenalty
from credit.estimators.ktae import KTAE
from credit.estimators.returns import GAE, GroupReturns, ReinforcePP
from credit.estimators.tempo import Tempo

__all__ = ["GAE", "GRPO", "KTAE", "RLOO", "DrGRPO", "EntropyForks", "GroupReturns", "KLPenalty", "ReinforcePP", "Tempo"]
