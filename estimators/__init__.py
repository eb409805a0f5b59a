"""The built-in stages. Each is also known by its name in strings: `Tempo()` is "tempo"."""

from credit.estimators.attention_credit import ABC, Uniform
from credit.estimators.controls import MatchNorm, RandomMask, RewardBlind, Shuffle
from credit.estimators.entropy_forks import EntropyForks
from credit.estimators.explained import RED, IntegratedGradients, LeaveOneOut, Lime, Mix, Shap
from credit.estimators.group import GRPO, RLOO, DrGRPO
from credit.estimators.implicit import PRIME, DPOReward
from credit.estimators.kl import KLPenalty
from credit.estimators.ktae import KTAE
from credit.estimators.oracle import Counterfactual, Oracle
from credit.estimators.outcomes import ClipOutcome
from credit.estimators.preplan_anchor import PreplanAnchor
from credit.estimators.probe import Probe
from credit.estimators.returns import GAE, GroupReturns, ReinforcePP
from credit.estimators.tempo import Tempo
from credit.estimators.thr import THR

__all__ = [
    "ABC",
    "GAE",
    "GRPO",
    "KTAE",
    "PRIME",
    "RED",
    "RLOO",
    "THR",
    "ClipOutcome",
    "Counterfactual",
    "DPOReward",
    "DrGRPO",
    "EntropyForks",
    "GroupReturns",
    "IntegratedGradients",
    "KLPenalty",
    "LeaveOneOut",
    "Lime",
    "MatchNorm",
    "Mix",
    "Oracle",
    "PreplanAnchor",
    "Probe",
    "RandomMask",
    "ReinforcePP",
    "RewardBlind",
    "Shap",
    "Shuffle",
    "Tempo",
    "Uniform",
]
