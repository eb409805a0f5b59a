"""The built-in stages. Each is also known by its name in strings: `Tempo()` is "tempo"."""

from credit.estimators import objectives as objectives
from credit.estimators.annotated import FSPO, RLMEC, RankGRPO, Spans
from credit.estimators.attention_credit import ABC, Uniform
from credit.estimators.controls import MatchNorm, RandomMask, RewardBlind, Shuffle
from credit.estimators.dcpo import DCPO
from credit.estimators.decs import DECS
from credit.estimators.downsampling import D3S, PolicyFilter
from credit.estimators.entropy_forks import EntropyForks
from credit.estimators.entropy_shaping import GRPOS, RLZVP, EntropyGTPO, GTPOConflict
from credit.estimators.explained import RED, IntegratedGradients, LeaveOneOut, Lime, Mix, Shap
from credit.estimators.group import GRPO, RLOO, DrGRPO
from credit.estimators.implicit import PRIME, DPOReward
from credit.estimators.kl import KLPenalty
from credit.estimators.ktae import KTAE
from credit.estimators.macro import MacroGAE, SegmentReward
from credit.estimators.monte_carlo import SPOChain, VinePPO
from credit.estimators.normalisers import BNPO, COPO, NoisyBackward, NoisyForward, TokenGRPO
from credit.estimators.oracle import Counterfactual, Oracle
from credit.estimators.outcomes import PAR, TTRL, ClipOutcome, Confidence, Overlong
from credit.estimators.preplan_anchor import PreplanAnchor
from credit.estimators.probe import Probe
from credit.estimators.prompt_ablation import VPPO, Endogenous
from credit.estimators.returns import GAE, GroupReturns, ReinforcePP
from credit.estimators.tempo import PrefixTD, Tempo
from credit.estimators.thr import THR
from credit.estimators.token_weights import HICRA, AdvantageReweighting, EffectiveRank
from credit.estimators.trees import SPOTree, TreePO
from credit.estimators.turns import IGPO, POAD, GiGPO, TurnGAE

__all__ = [
    "ABC",
    "BNPO",
    "COPO",
    "D3S",
    "DCPO",
    "DECS",
    "FSPO",
    "GAE",
    "GRPO",
    "GRPOS",
    "HICRA",
    "IGPO",
    "KTAE",
    "PAR",
    "POAD",
    "PRIME",
    "RED",
    "RLMEC",
    "RLOO",
    "RLZVP",
    "THR",
    "TTRL",
    "VPPO",
    "AdvantageReweighting",
    "ClipOutcome",
    "Confidence",
    "Counterfactual",
    "DPOReward",
    "DrGRPO",
    "EffectiveRank",
    "Endogenous",
    "EntropyForks",
    "EntropyGTPO",
    "GTPOConflict",
    "GiGPO",
    "GroupReturns",
    "IntegratedGradients",
    "KLPenalty",
    "LeaveOneOut",
    "Lime",
    "MacroGAE",
    "MatchNorm",
    "Mix",
    "NoisyBackward",
    "NoisyForward",
    "Oracle",
    "Overlong",
    "PolicyFilter",
    "PrefixTD",
    "PreplanAnchor",
    "Probe",
    "RandomMask",
    "RankGRPO",
    "ReinforcePP",
    "RewardBlind",
    "SPOChain",
    "SPOTree",
    "SegmentReward",
    "Shap",
    "Shuffle",
    "Spans",
    "Tempo",
    "TokenGRPO",
    "TreePO",
    "TurnGAE",
    "Uniform",
    "VinePPO",
]
