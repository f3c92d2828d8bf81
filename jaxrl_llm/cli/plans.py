"""A plan's summary as text."""

from typing import Any

_PHASES = {"always": "Always", "sampling": "While sampling", "update": "During the update"}


def describe(plan: dict[str, Any]) -> str:
    work, estimate = plan["workload"], plan["estimate"]
    need = f"{'' if plan['compiled'] else 'at least '}{_gib(plan['bytes_per_chip'])}"
    slices = f"{plan['slices']} x " if plan["slices"] > 1 else ""
    settings = {f"mesh.{key}": value for key, value in plan["mesh"].items() if key != "data"}
    settings |= {f"speed.{key}": value for key, value in plan["speed"].items()}
    lines = [
        f"{'Fits' if plan['fits'] else 'Does not fit'} on {slices}{plan['topology']} ({plan['chips']} chips): "
        f"{need} of each chip's {_gib(plan['capacity_bytes'])}, with the peak in {plan['peak']}.",
        f"A step: {work['responses']} responses of {work['new_tokens']} tokens, "
        f"to {work['prompts']} prompts of {work['prompt_tokens']}.",
        "",
    ]
    for phase, parts in plan["memory"].items():
        own = f", on {plan['own_chips'][phase]} chips" if phase in plan["own_chips"] else ""
        lines.append(f"{_PHASES.get(phase, f'The {phase}') + own:<34}{_gib(sum(parts.values())):>12}")
        lines += [f"  {name:<32}{_gib(size):>12}" for name, size in parts.items() if size]
    lines += ["", "Layout: " + " ".join(f"--config.{key}={value}" for key, value in settings.items())]
    if loops := plan["sampler"]["host_loops"]:
        lines.append(f"The host drives {loops} loops inside each token, which the estimates leave out.")
    if estimate:
        lines.append(
            f"Estimates, not measurements: {estimate['flops']:.2e} FLOPs a step, and "
            f"{_gib(estimate['collective_bytes_per_chip'])} of collectives for each chip. At the chips' peak rates "
            f"(a roofline) a step takes {estimate['step_s']:.1f} s: {estimate['sample_s']:.1f} s to sample and "
            f"{estimate['update_s']:.1f} s to update."
        )
    if not plan["fits"]:
        lines.append(plan["advice"])
    return "\n".join(lines)


def describe_ranking(found: dict[str, Any]) -> str:
    lines = ["Estimates from shapes, not measurements. Memory leaves out activations, so plan the one that you choose."]
    lines += ["", f"{'A step':>10}{'Sample':>10}{'Update':>10}{'A chip, at least':>18}"]
    for x in found["placements"]:
        times = "".join(f"{x[key]:>8.1f} s" for key in ("step_s", "sample_s", "update_s"))
        flags = " ".join(f"--config.{key}={value}" for key, value in x["config"].items())
        lines.append(f"{times}{_gib(x['least_bytes_per_chip']):>18}  {'' if x['may_fit'] else 'Too large: '}{flags}")
    return "\n".join(lines)


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"
