"""The single check of whether a version may be read: its status, its name's terms, and the terms it inherits."""

import math
import time
from dataclasses import replace

from mldpfs.errors import NotPermitted
from mldpfs.spec.refs import Ref, Version
from mldpfs.spec.terms import Terms
from mldpfs.versions.log.history import History, VersionRecord


class AccessPolicy:
    """The access rules of one version. `histories` has the version's own, and any that it inherits terms from."""

    def __init__(self, ref: Ref, histories: dict[str, History], purpose: str | None) -> None:
        self.ref = ref
        self.histories = histories
        self.history = histories[ref.full_name]
        self.record = self.history.resolve(ref)
        # If an upstream log is unreadable, the terms that were copied at publication apply.
        all_terms = {
            name: Terms.from_dict(stored_terms) for name, stored_terms in self.record.entry.get("inherits", {}).items()
        }
        all_terms.update({name: history.terms for name, history in histories.items() if history.records})
        self.terms = {name: terms for name, terms in all_terms.items() if terms}
        self.deadline = min((terms.deadline for terms in self.terms.values()), default=math.inf)
        self.purge_message = self._find_purge_message()
        denial_reasons = (terms.get_denial_reason(name, purpose) for name, terms in self.terms.items())
        self.denial_reason = next(filter(None, denial_reasons), None)

    @property
    def is_revoked(self) -> bool:
        """Whether the version is purged or expired, so that no purpose may read it."""
        return self.purge_message is not None or time.time() >= self.deadline

    def check(self) -> None:
        """Raise NotPermitted if the version is purged, its terms have expired, or they forbid the purpose."""
        if self.purge_message is not None:
            raise NotPermitted(self.purge_message)
        if time.time() >= self.deadline:
            name, terms = min(self.terms.items(), key=lambda item: item[1].deadline)
            raise NotPermitted(
                f"{self.ref} may no longer be read: the terms of {name} expired at {terms.expires}; "
                f"its owner can renew them with `mldpfs terms {name} --expires DATE`"
            )
        if self.denial_reason is not None:
            raise NotPermitted(f"{self.ref} may not be read: {self.denial_reason}")

    def plan_eviction(self) -> tuple[list[VersionRecord], list[VersionRecord]]:
        """For a revoked version, return the versions to evict, and the versions whose objects may stay cached."""
        if time.time() >= self.deadline:
            expired = [history for history in self.histories.values() if time.time() >= history.terms.deadline]
            return [self.record, *(record for history in expired for record in history.list_versions())], []
        newest = (history.get_newest() for history in self.histories.values())
        return [self.record], [record for record in newest if record and record is not self.record]

    def _find_purge_message(self) -> str | None:
        """Return an error message if the version or a member of the package is purged, or None."""
        if not self.record.is_live:
            return self.history.describe_purge(str(replace(self.ref, version=())), self.record)
        for pin in self.record.pins if self.record.role == "package" else ():
            history = None if pin.store else self.histories.get(pin.full_name)
            if history and (member := history.records.get(Version(*pin.version))) and not member.is_live:
                return f"{self.ref} holds a purged version: {history.describe_purge(pin.full_name, member)}"
        return None
