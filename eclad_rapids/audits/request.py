"""What an audit is asked to do: its options, with the last audit's wherever none is given."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from eclad_rapids._files import is_path
from eclad_rapids._progress import log
from eclad_rapids._remote import as_path, local_file
from eclad_rapids.audits.session import usual_per_class
from eclad_rapids.checks.registry import CHECKS
from eclad_rapids.errors import InputError
from eclad_rapids.experiments.expected_region import ExpectedRegion, asks_for_masks, expected_region
from eclad_rapids.experiments.worker import Setup
from eclad_rapids.options.checks import AuditOptions
from eclad_rapids.options.declaration import flag, is_given
from eclad_rapids.runs.review import as_list
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.boxes.formats import annotations_at
from eclad_rapids.store.group import REPLACED_AUDIT
from eclad_rapids.verdicts.policy import Policy

Details = Mapping[str, Any]
"""The attribute `audit` of a store, which is empty if there is none."""


def replaced_audit(run: StoredRun, options: AuditOptions) -> Details:
    """Return the options with which the run that was overwritten by this one had been audited."""
    earlier = run.attributes.get(REPLACED_AUDIT, {})
    if earlier.get("masks") is None or earlier["root"] == run.attributes["data"]["root"]:
        return earlier
    # The old masks could fit other images by their names, and would then mark the wrong things.
    if not (options.ignore_masks or expected_region(run, options, usual_per_class(run))):
        raise InputError(
            f"The run that this one has replaced was of other images, and had the masks in "
            f"{earlier['masks']}. Give these images' masks with --masks, or add --ignore-masks."
        )
    return earlier | {"masks": None}


def with_moved_boxes(earlier: Details, options: AuditOptions, run: StoredRun) -> AuditOptions:
    """Take the masks from `--data`, if they were the data's own boxes and that has moved."""
    are_own = run.annotations is not None and earlier.get("masks") in (None, str(run.annotations))
    is_open = options.masks is None and not options.ignore_masks and run.traits.locates_evidence
    if not (are_own and is_open and is_path(options.data)):
        return options
    moved = annotations_at(as_path(options.data).resolve())
    return options if moved in (None, run.annotations) else replace(options, masks=moved)


def with_options_of(earlier: Details, options: AuditOptions, run: StoredRun) -> AuditOptions:
    """Fill in an earlier audit's options, so that a later one is never weaker by accident."""
    request = earlier.get("request", {})
    kept = {"group": earlier.get("group"), **masks_of_audit(earlier, options)}
    if (request.get("max_per_class") or 0) > usual_per_class(run):
        kept["max_per_class"] = request["max_per_class"]
    kept = {name: v for name, v in kept.items() if v is not None and not is_given(options, name)}
    for name in sorted(kept.keys() & {"masks", "group", "max_per_class"}):
        log.info("Keeping %s %s from the last audit", flag(name), kept[name])
    options = replace(options, **kept)
    return replace(options, group=options.group or None)


def masks_of_audit(earlier: Details, options: AuditOptions) -> dict[str, Any]:
    """Return an earlier audit's options about masks, unless those given are about other masks."""
    if options.ignore_masks:
        return {}
    if earlier.get("masks") is None:
        was_ignored = earlier.get("request", {}).get("ignore_masks")
        return {"ignore_masks": True} if was_ignored and not asks_for_masks(options) else {}
    # The first release recorded no more than these two.
    recorded = earlier.get("mask_options") or {name: earlier[name] for name in ("masks", "margin")}
    folder = as_path(recorded["masks"])
    is_there = folder.exists() or (folder.suffix == ".xml" and folder.parent.exists())
    if options.masks is not None:
        is_same = as_path(options.masks).resolve() == folder.resolve() or not is_there
        return recorded if is_same else {}
    if not is_there:
        raise InputError(
            f"The last audit used the masks in {folder}, which are no longer there. Give `eclad "
            "audit` their folder with --masks, or drop that test with --ignore-masks."
        )
    return recorded


def policy_for(earlier: Details, path: Any) -> Policy:
    """Read a policy's file, or without one keep the earlier audit's policy."""
    if path is not None:
        return Policy.read(local_file(path))
    if (policy := Policy.of_audit(earlier)).name is None:
        return Policy()
    log.info("Keeping the policy %s from the last audit", policy.name)
    return policy


def standard_of(earlier: Details, options: AuditOptions, policy: Policy) -> dict[str, Any]:
    """Return what decides how an audit's measurements are judged, and so may change afterwards."""
    limit = options.fail_above
    before = earlier.get("outside_limit", earlier.get("fail_above"))
    if limit is None and before is not None and before < policy.limits.evidence_outside:
        limit = before
    gates = {"fail_on": options.fail_on, "fail_above": options.fail_above}
    return gates | {"outside_limit": limit, "policy": policy.as_json()}


def request_of(options: AuditOptions, setup: Setup) -> dict[str, Any]:
    """Return all that decides an audit's measurements, besides its run."""
    region = setup.region
    return {
        "revisions": {check.kind: check.revision for check in CHECKS},
        "limits": asdict(setup.limits),
        "group": options.group,
        "seeds": int(options.seeds),
        "max_per_class": options.max_per_class and int(options.max_per_class),
        "masks": region
        and [str(region.masks.folder.resolve()), region.margin, region.fingerprint()],
        "ignore_masks": bool(options.ignore_masks),
    }


def mask_options(options: AuditOptions, region: ExpectedRegion) -> dict[str, Any]:
    """Return the options with which another audit would read the same masks."""
    return {
        "masks": str(region.masks.folder.absolute()),
        "margin": region.margin,
        "important": sorted(region.legend.important),
        "void": sorted(region.legend.void) or None,
        "mask_type": "labels" if region.legend.white is None else "binary",
        "unmasked": as_list(options.unmasked),
    }
