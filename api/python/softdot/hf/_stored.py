"""Reads the quantization_config that a checkpoint was saved with."""

from typing import Any

METHODS = "softdot", "mxfp4", "fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "nvfp4"


def check(stored: dict[str, Any]) -> None:
    """Refuses a checkpoint whose weights would load, but mean something else."""
    method = stored.get("quant_method", "modelopt")
    if method not in METHODS:
        raise ValueError(
            f"the checkpoint's quant_method is {method!r}, but must be one of {', '.join(METHODS)}"
        )
    # Other rotations are in the weights already, or cancel between queries and keys.
    for scheme in groups_of(stored.get("transform_config") or {}):
        for rotation in scheme["apply"]:
            if rotation["location"] in ("input", "output"):
                raise ValueError(
                    f"the checkpoint's transform_config rotates the {rotation['location']} of"
                    f" {rotation['targets']} at run time, which softdot does not do"
                )


def groups_of(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Leaves out those that only name a preset, whose blocks are the usual ones."""
    return [g for g in (config.get("config_groups") or {}).values() if isinstance(g, dict)]


def block_of(weights: dict[str, Any]) -> list[int] | None:
    if sides := weights.get("block_structure"):
        return [int(side) for side in (sides.split("x") if isinstance(sides, str) else sides)]
    columns = weights.get("group_size") or -1  # which means a whole row
    return [1, columns] if columns > 0 else None


def fp8_blocks(stored: dict[str, Any]) -> list[list[int]]:
    """The rows and columns that share a scale, in any of the checkpoint's layers."""
    groups = [group.get("weights") or {} for group in groups_of(stored)]
    named = [block_of(weights) for weights in groups if weights.get("num_bits") == 8]
    blocks = [block for block in (stored.get("weight_block_size"), *named) if block]
    # Among powers of two, the shape of a layer's scales tells which block it has.
    for block in blocks:
        if any(side < 1 or side & (side - 1) for side in block):
            raise ValueError(
                f"the checkpoint has blocks of {tuple(block)}, but each side must be a power of two"
            )
    return blocks
