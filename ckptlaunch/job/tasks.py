"""The table of tasks. Other code asks a task for its properties, and never for its name."""

from dataclasses import dataclass
from enum import Enum, auto


class Objective(Enum):
    """What the model's last layer gives, and how that becomes a loss."""

    TOKEN_LIKELIHOOD = auto()  # the log-probability of each label
    SEQUENCE_SCORE = auto()  # a score or a few, from a head that is tiny beside a vocabulary's
    DIVERGENCE = auto()  # between the whole logits and a teacher's


class ReferencePass(Enum):
    """When a batch goes through the reference, which is the model as it was before training."""

    IN_THE_LOSS = auto()  # while the trained model's own pass waits for backward
    AFTER_GENERATION = auto()  # before any pass that trains


@dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """A kind of training."""

    name: str
    trl_trainers: tuple[str, ...]  # the classes that are estimated as this task
    objective: Objective = Objective.TOKEN_LIKELIHOOD
    sequences_per_sample: int = 1
    usual_labels: int = 0  # the outputs of its scoring head, unless the job says otherwise
    split_is_free: bool = False  # the result is known not to depend on how the batch is split into passes
    has_fused_loss: bool = False
    least_micro_batch: int = 1
    reference_pass: ReferencePass | None = None
    usually_has_reference: bool = False
    reference_part: str = "reference"  # the key of its weights in a plan's `parts`
    scores_mismatched_pairs: bool = False  # in a second pass of each model, without gradients
    can_generate: bool = False  # it does where the job has a `completion_len`
    usual_generations: int = 0  # completions for a prompt, if it always generates them in groups
    always_scores_old_policy: bool = False  # after each generation, even if no step comes between
    caveat: str | None = None  # what the estimate leaves out, with no last full stop

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return task_named, (self.name,)  # a copy must be the table's own row, as rows compare by identity

    @property
    def is_next_token_loss(self) -> bool:
        """Whether the loss is the model's own: a sum over tokens, which may be taken in any pieces."""
        return self.has_fused_loss and self.reference_pass is None

    @property
    def needs_teacher(self) -> bool:
        return self.objective is Objective.DIVERGENCE


SUPERVISED = Task(
    name="sft",
    trl_trainers=("SFTTrainer",),
    split_is_free=True,
    has_fused_loss=True,
)
DISTILLATION = Task(
    name="distill",
    trl_trainers=("GKDTrainer", "DistillationTrainer"),
    objective=Objective.DIVERGENCE,
    can_generate=True,
)
CLASSIFICATION = Task(
    name="classify",
    trl_trainers=(),
    objective=Objective.SEQUENCE_SCORE,
    usual_labels=2,
    split_is_free=True,
)
UNMODELLED_TASK = Task(
    name="other",
    trl_trainers=(
        "ORPOTrainer",
        "CPOTrainer",
        "OnlineDPOTrainer",
        "PPOTrainer",
        "AsyncDistillationTrainer",
        "AsyncGRPOTrainer",
        "HarnessAsyncGRPOTrainer",
        "GMPOTrainer",
        "GOLDTrainer",
        "IWOPDTrainer",
        "SDFTTrainer",
        "SDPOTrainer",
        "ServerDistillationTrainer",
    ),
    caveat="This trainer is estimated as supervised fine-tuning. Generation and extra models are not counted",
)
_TABLE = (
    SUPERVISED,
    Task(
        name="dpo",
        trl_trainers=("DPOTrainer",),
        sequences_per_sample=2,
        split_is_free=True,
        has_fused_loss=True,
        reference_pass=ReferencePass.IN_THE_LOSS,
        usually_has_reference=True,
        reference_part="teacher",  # programs have read it under this name since format 1
    ),
    Task(
        name="kto",
        trl_trainers=("KTOTrainer",),
        has_fused_loss=True,
        least_micro_batch=2,  # each prompt is also paired with its neighbour's completion
        reference_pass=ReferencePass.IN_THE_LOSS,
        usually_has_reference=True,
        scores_mismatched_pairs=True,
    ),
    Task(
        name="grpo",
        trl_trainers=("GRPOTrainer",),
        split_is_free=True,
        has_fused_loss=True,
        reference_pass=ReferencePass.AFTER_GENERATION,
        can_generate=True,
        usual_generations=8,
    ),
    Task(
        name="rloo",
        trl_trainers=("RLOOTrainer",),
        split_is_free=True,
        has_fused_loss=True,
        reference_pass=ReferencePass.AFTER_GENERATION,
        usually_has_reference=True,
        can_generate=True,
        usual_generations=2,
        always_scores_old_policy=True,
    ),
    Task(
        name="reward",
        trl_trainers=("RewardTrainer",),
        objective=Objective.SEQUENCE_SCORE,
        usual_labels=1,
        sequences_per_sample=2,
    ),
    DISTILLATION,
    CLASSIFICATION,
    UNMODELLED_TASK,
)
TASKS = {task.name: task for task in _TABLE}

# A script that names several trainers is taken to run the first of them here. The supervised one is
# last, because others derive from it or warm up with it.
_BY_PRECEDENCE = (DISTILLATION, *(task for task in _TABLE[1:] if task is not DISTILLATION), SUPERVISED)
TASK_OF_TRL_TRAINER = {trainer: task for task in _BY_PRECEDENCE for trainer in task.trl_trainers}


def task_named(name: str) -> Task:
    return TASKS[name]


def is_classifier_class(name: str) -> bool:
    """Whether this is the name of a transformers class with a head of a few outputs."""
    return name.endswith(("ForSequenceClassification", "ForTokenClassification"))
