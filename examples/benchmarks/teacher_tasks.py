"""The tasks of `teachers.py`: a student, a teacher, data, and each method's steps in the same processor time."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from trl_induced_reward import TeacherForcingConfig, TeacherForcingTrainer, load_text_dataset

SAMPLES = Path(__file__).parents[1] / "data"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENING, SIGN_OFF = "Thanks for writing in!", "Warm regards, the Help Desk."
QUIET = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "use_cpu": True, "bf16": False}


@dataclass
class Task:
    student: str
    teacher: str
    train: list[dict]
    validation: list[dict]
    test: list[dict]
    batch: int
    limit: int
    rates: tuple[float, ...]
    steps: dict[str, int]  # by method. The first is the one that the others are compared with
    best: dict[str, dict]  # each method's settings, unless `--tune` chooses them anew
    passes: Callable[[str, str], bool] | None = None  # of an output and its reference. Without it, sacreBLEU
    lora: bool = False
    seeds: tuple[int, ...] = (1,)
    tuning_share: float = 1.0  # of the steps
    ablations: dict[str, dict] = field(default_factory=dict)  # of ours, at its best rate, on the validation rows


def adapter() -> LoraConfig:
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")


def rates(**by_method: float) -> dict[str, dict]:
    return {method: {"learning_rate": rate} for method, rate in by_method.items()}


def divergences(*names: str, **settings) -> dict[str, dict]:
    return {f"divergence={name!r}": {"divergence": name, **settings} for name in names}


def same(output: str, reference: str) -> bool:
    return output.split() == reference.split()


def splits(folder: Path, show: Callable[[str], object], validation: int, test: int) -> list[list[dict]]:
    data = load_text_dataset(folder)
    sizes = {"train": len(data["train"]), "validation": validation, "test": test}
    return [[{**r, "prompt": show(r["prompt"])} for r in data[name].to_list()[:size]] for name, size in sizes.items()]


def chat(system: str, request: str) -> list[dict]:
    return [{"role": "system", "content": system}, {"role": "user", "content": request}]


def taught(folder: Path, model, tokenizer, rows: list[dict], lora: bool = False, **settings) -> str:
    """A model that was teacher-forced on these rows, once."""
    if not (folder / "config.json").exists():
        config = TeacherForcingConfig(str(folder), label_smoothing_factor=0.0, **QUIET, **settings)
        trainer = TeacherForcingTrainer(model, config, rows, None, tokenizer, adapter() if lora else None)
        trainer.train()
        trainer.processing_class.save_pretrained(folder)
        (trainer.model.merge_and_unload() if lora else trainer.model).save_pretrained(folder)
    return str(folder)


def tiny(backend: Tokenizer, seed: int, width: int, layers: int):
    torch.manual_seed(seed)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    config = LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=4, pad_token_id=0, eos_token_id=1, **sizes)
    return AutoModelForCausalLM.from_config(config), tokenizer


def translation(data: Path, work: Path) -> Task:
    rows = splits(data / "multi30k", "Translate German to English: {}".format, 500, 1000)
    steps, models = {"ours": 160, "outputs": 200}, ("google/flan-t5-small", "google/flan-t5-base")
    return Task(
        *models, *rows, 8, 48, (2.5e-4, 5e-4, 1e-3), steps, rates(ours=2.5e-4, outputs=2.5e-4), tuning_share=5 / 16
    )


def causal(data: Path, work: Path) -> Task:
    rows = splits(
        data / "multi30k",
        lambda text: chat("You translate German to English.", f"Translate to English: {text}"),
        80,
        200,
    )
    steps = {"ours": 16, "distillation": 12, "outputs": 28}
    teacher, ablations = (
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        divergences("symmetric_kl", "reverse_kl", "forward_kl", learning_rate=1e-3),
    )
    return Task(
        SMOL,
        teacher,
        *rows,
        4,
        32,
        (3e-4, 1e-3, 3e-3),
        steps,
        rates(ours=3e-4, distillation=3e-4, outputs=1e-3),
        lora=True,
        ablations=ablations,
    )


def other_tokenizer(data: Path, work: Path) -> Task:
    task = causal(data, work)
    task.teacher, task.steps, task.ablations = "google/flan-t5-base", {"ours": 48, "outputs": 52}, {}
    task.best = rates(ours=3e-3, outputs=3e-3)
    return task


def other_tokenizer_longer(data: Path, work: Path) -> Task:
    task = other_tokenizer(data, work)
    task.steps = {"ours": 120, "outputs": 156}
    return task


def style(data: Path, work: Path) -> Task:
    """Passing takes both the opening and the sign-off. The texts are model-written."""
    known, prompts, unseen = (
        [{**row, "prompt": chat("Answer.", row["prompt"])} for row in load_text_dataset(SAMPLES / name)["train"]]
        for name in ("answers.tsv", "questions.txt", "more_answers.tsv")
    )
    styled = [{**row, "completion": f"{OPENING} {row['completion']} {SIGN_OFF}"} for row in known]
    settings = {"max_steps": 20, "per_device_train_batch_size": 4, "learning_rate": 2e-3}
    teacher = taught(work / "styled", SMOL, None, styled, lora=True, **settings)

    def passes(output: str, _: str) -> bool:
        return output.strip().startswith(OPENING) and output.strip().endswith(SIGN_OFF)

    steps = {"ours": 16, "distillation": 16}
    best = {"ours": {"learning_rate": 4e-3}, "distillation": {"learning_rate": 4e-3, "beta": 0.0}}
    return Task(SMOL, teacher, prompts, known[:16], unseen, 4, 64, (5e-4, 1.5e-3, 4e-3), steps, best, passes, lora=True)


def scan(data: Path, work: Path) -> Task:
    """Commands of up to ten actions. The student is trained from scratch, and the teacher further."""
    rows = splits(data / "scan", "{} =".format, 1000, 1000)
    train, validation, test = (
        [{**row, "completion": f" {row['completion']}"} for row in split if len(row["completion"].split()) <= 10]
        for split in rows
    )
    words = sorted({word for row in train for word in (row["prompt"] + row["completion"]).split()})
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["<pad>", "</s>", *words])}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    student = taught(work / "scan-student", *tiny(backend, 0, 64, 2), train, max_steps=400, learning_rate=3e-3)
    teacher = taught(work / "scan-teacher", student, None, train, max_steps=400, learning_rate=3e-3, seed=1)
    steps = {"ours, with the verifier": 900, "ours": 900, "distillation": 740, "grpo": 1000}
    best = rates(ours=1e-3, distillation=1e-3, grpo=1e-4) | {"ours, with the verifier": {"learning_rate": 1e-3}}
    ablations = {
        "no full-vocabulary term": {"exact_term": False},
        "discount=1": {"discount": 1.0},
        "no lag": {"sync_steps": 1},
        "five times the rate": {"learning_rate": 5e-3},
        "five times the rate, and no lag": {"learning_rate": 5e-3, "sync_steps": 1},
    }
    tried = (1e-4, 3e-4, 1e-3)
    return Task(student, teacher, train, validation, test, 32, 12, tried, steps, best, same, ablations=ablations)


def scan_from_scratch(data: Path, work: Path) -> Task:
    """The same teacher, and a student of random weights."""
    task, folder = scan(data, work), work / "scan-random"
    torch.manual_seed(5)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(task.student)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(task.student).save_pretrained(folder)
    task.student, task.steps, task.rates = (
        str(folder),
        {"ours": 600, "outputs": 750, "distillation": 400},
        (1e-3, 3e-3, 1e-2),
    )
    task.best = rates(ours=3e-3, outputs=3e-3, distillation=3e-3)
    return task


def codes(data: Path, work: Path, whole_numbers: bool = False) -> Task:
    """Eight three-digit codes, of which the student has learned other ones. It splits numbers into digits."""
    names = [" red", " blue", " green", " gold", " pink", " grey", " teal", " plum"]

    def knowing(name: str, seed: int, numbers: list[str]) -> tuple[str, list[dict]]:
        draw = random.Random(seed).randint
        rows = [{"prompt": f"code{name}:", "completion": f" {draw(100, 999)}."} for name in names]
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        learner = trainers.BpeTrainer(special_tokens=["<pad>", "</s>"], initial_alphabet=list(".:0123456789"))
        backend.train_from_iterator(["code", *names, *numbers], learner)
        return taught(work / name, *tiny(backend, seed, 64, 2), rows, max_steps=150, learning_rate=3e-3), rows

    student, _ = knowing("codes-student", 1, [])
    teacher, rows = knowing(f"codes-{whole_numbers}", 0, [f" {number}" for number in range(100, 1000) if whole_numbers])
    steps = {"ours": 200, "outputs": 400, "gold" if whole_numbers else "distillation": 300}
    ablations = divergences("reverse_kl", "forward_kl", "jsd", teacher_rows=False)
    return Task(
        student,
        teacher,
        rows * 8,
        rows,
        rows,
        16,
        8,
        (1e-3, 3e-3, 1e-2),
        steps,
        rates(**dict.fromkeys(steps, 1e-3)),
        same,
        ablations=ablations,
    )


def codes_other_tokenizer(data: Path, work: Path) -> Task:
    return codes(data, work, whole_numbers=True)


TASKS = {
    task.__name__: task
    for task in (
        translation,
        causal,
        other_tokenizer,
        other_tokenizer_longer,
        style,
        scan,
        scan_from_scratch,
        codes,
        codes_other_tokenizer,
    )
}
