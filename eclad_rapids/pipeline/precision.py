"""Resolving `--precision` to the precision that a run uses."""

from dataclasses import replace

from eclad_rapids._fallbacks import report_fallback
from eclad_rapids.execution.pools import Pool
from eclad_rapids.pipeline.plan import Plan


def with_precision_of(pool: Pool, plan: Plan) -> Plan:
    """Return the plan with the precision that a new run on this pool would have."""
    if plan.settings.precision not in ("auto", "tf32"):
        return plan
    has_tf32 = pool.supports_tf32 and plan.dtype == "float32"
    return replace(plan, settings=replace(plan.settings, precision="tf32" if has_tf32 else "fp32"))


def can_resume_with(requested: str, recorded: str) -> bool:
    """Say whether a command that asks for one precision may take over a store that has another."""
    return requested == recorded or (requested == "auto" and recorded != "bf16")


def report_missing_tf32(requested: str, plan: Plan, pool: Pool) -> None:
    """Report a fallback if the user, or the run's earlier blocks, lead one to expect TF32."""
    if requested == "tf32" and plan.settings.precision == "fp32":
        message = "TF32 needs a float32 model and a recent NVIDIA GPU, so the run is in fp32."
        report_fallback("precision", message)
    elif plan.settings.precision == "tf32" and not pool.supports_tf32:
        message = "The run began in tf32, and went on in fp32 on hardware that has no TF32."
        report_fallback("precision", message)
