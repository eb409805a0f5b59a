"""The built-in stages. Each is also known by its name in strings: `Tempo()` is "tempo"."""

from credit.estimators import objectives as objectives
from credit.estimators.annotated import FSPO, RLMEC, RankGRPO, Spans
from credit.estimators.anytime import BRPO
from credit.estimators.ares import ARES
from credit.estimators.attention_credit import ABC, Uniform
from credit.estimators.conflict_tokens import GTPOConflict
from credit.estimators.control_variate import ControlVariate
from credit.estimators.controls import MatchNorm, RandomMask, RewardBlind, Shuffle
from credit.estimators.counterfactual import Counterfactual
from credit.estimators.dcpo import DCPO
from credit.estimators.decision_mask import DecisionMask
from credit.estimators.decs import DECS
from credit.estimators.distillation import IWOPD, OPD, RLSD, SDAR, InTRO
from credit.estimators.downsampling import D3S, PolicyFilter
from credit.estimators.effective_rank import EffectiveRank
from credit.estimators.endogenous import Endogenous
from credit.estimators.entropy_forks import EntropyForks
from credit.estimators.entropy_shaping import GRPOS, RLZVP, EntropyGTPO
from credit.estimators.explained import RED, IntegratedGradients, LeaveOneOut, Lime, Mix, Shap
from credit.estimators.flow_reward import RLFR
from credit.estimators.group import GRPO, RLOO, DrGRPO
from credit.estimators.group_divergence import TWGRPO
from credit.estimators.imitation import OTR, SHAD, ALoL, Imitate
from credit.estimators.implicit import PRIME, DPOReward
from credit.estimators.kl import KLPenalty
from credit.estimators.ktae import KTAE
from credit.estimators.label_free import TTRL, Confidence
from credit.estimators.macro_gae import MacroGAE
from credit.estimators.monte_carlo import SPOChain, VinePPO
from credit.estimators.noisy_verifier import NoisyBackward, NoisyForward
from credit.estimators.normalisers import BNPO, COPO, TokenGRPO
from credit.estimators.optimal_baseline import OTB
from credit.estimators.oracle import Oracle
from credit.estimators.outcomes import PAR, ClipOutcome, Overlong
from credit.estimators.peers import GDPO, OPO, MaxRL, PassK, PassKBest, ReMax
from credit.estimators.prefix_scorer import PrefixScorer
from credit.estimators.preplan_anchor import PreplanAnchor
from credit.estimators.probe import Probe
from credit.estimators.prompt_ablation import VPPO
from credit.estimators.returns import GAE, VAPOGAE, GroupReturns, Reinforce, ReinforcePP
from credit.estimators.segment_reward import SegmentReward
from credit.estimators.self_reward import LaSeR
from credit.estimators.shared_turns import ARIA, SALT
from credit.estimators.step_rewards import AnswerProgress, ProcessReward
from credit.estimators.tempo import PrefixTD, Tempo
from credit.estimators.thr import THR
from credit.estimators.token_weights import HICRA, AdvantageReweighting
from credit.estimators.trees import SPOTree, TreePO
from credit.estimators.turn_critics import POAD, TurnGAE
from credit.estimators.turn_q import TurnQ
from credit.estimators.turns import IGPO, GiGPO

__all__ = [
    "ABC",
    "ARES",
    "ARIA",
    "BNPO",
    "BRPO",
    "COPO",
    "D3S",
    "DCPO",
    "DECS",
    "FSPO",
    "GAE",
    "GDPO",
    "GRPO",
    "GRPOS",
    "HICRA",
    "IGPO",
    "IWOPD",
    "KTAE",
    "OPD",
    "OPO",
    "OTB",
    "OTR",
    "PAR",
    "POAD",
    "PRIME",
    "RED",
    "RLFR",
    "RLMEC",
    "RLOO",
    "RLSD",
    "RLZVP",
    "SALT",
    "SDAR",
    "SHAD",
    "THR",
    "TTRL",
    "TWGRPO",
    "VAPOGAE",
    "VPPO",
    "ALoL",
    "AdvantageReweighting",
    "AnswerProgress",
    "ClipOutcome",
    "Confidence",
    "ControlVariate",
    "Counterfactual",
    "DPOReward",
    "DecisionMask",
    "DrGRPO",
    "EffectiveRank",
    "Endogenous",
    "EntropyForks",
    "EntropyGTPO",
    "GTPOConflict",
    "GiGPO",
    "GroupReturns",
    "Imitate",
    "InTRO",
    "IntegratedGradients",
    "KLPenalty",
    "LaSeR",
    "LeaveOneOut",
    "Lime",
    "MacroGAE",
    "MatchNorm",
    "MaxRL",
    "Mix",
    "NoisyBackward",
    "NoisyForward",
    "Oracle",
    "Overlong",
    "PassK",
    "PassKBest",
    "PolicyFilter",
    "PrefixScorer",
    "PrefixTD",
    "PreplanAnchor",
    "Probe",
    "ProcessReward",
    "RandomMask",
    "RankGRPO",
    "ReMax",
    "Reinforce",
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
    "TurnQ",
    "Uniform",
    "VinePPO",
]
