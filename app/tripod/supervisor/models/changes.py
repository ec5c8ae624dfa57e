"""Ships, rolls back and removes models. One model's changes take turns, and never wait for another model's."""

from dataclasses import replace
from logging import ERROR, INFO

from tripod.supervisor.catalogue import Listed
from tripod.supervisor.models.events import Change, Reply
from tripod.supervisor.models.lifecycle import Draft
from tripod.supervisor.models.state import Model, Progress, Version


def advance(draft: Draft) -> None:
    """Work on each model's oldest change, and answer the changes that have nothing left to wait for."""
    waiting: dict[str, Change] = {}
    for change, progress in draft.state.changes.items():
        leaving = (each for each in draft.state.versions.values() if each.phase in ("draining", "unloading"))
        if progress.reply is None:
            waiting.setdefault(change.name, change)
        elif all(each.entry.name != change.name for each in leaving):
            draft.update(changes={other: each for other, each in draft.state.changes.items() if other is not change})
            draft.commands.append(progress.reply)
    for name, change in waiting.items():
        if change.listed is None:
            unloaded = draft.state.unloaded | {name} if change.cause == "client" else draft.state.unloaded - {name}
            draft.update(unloaded=unloaded, models={k: each for k, each in draft.state.models.items() if k != name})
            draft.progress(change, reply=Reply(change))
        elif name in draft.state.unloaded and change.cause != "client":
            draft.progress(change, reply=Reply(change))
        else:
            _work_on(draft, change, change.listed, draft.state.changes[change])


def _work_on(draft: Draft, change: Change, listed: Listed, progress: Progress) -> None:
    """A default that is serving goes on doing so until its replacement can."""
    model, old = draft.state.models.get(listed.name), draft.state.find(listed.name)
    rolled_back_to = model.chosen if model and listed.default in model.still_passed_over(listed) else None
    number = change.number or rolled_back_to or listed.default
    number = number if number in listed.versions else listed.default
    entry, serving = listed.versions[number], old if old and old.phase == "ready" else None
    if progress.candidate is None:
        if change.cause != "client" and (serving is None or serving.entry == entry):
            _adopt(draft, change, listed, serving.entry.version if serving else number, serving)
            draft.progress(change, reply=Reply(change))
            return
        if change.cause != "client":
            draft.log(INFO, f"Loading {entry.title}, whose files are new")
        known = draft.state.find(listed.name, number)
        is_fit = known is not old and known and known.entry == entry and known.deployment and not known.is_broken
        draft.progress(change, candidate=(known if known and is_fit else draft.create(entry)).id)
        return
    new = draft.state.versions[progress.candidate]
    if error := progress.error or (new.failure if new.is_broken else None):
        if old and change.cause != "client":
            draft.log(ERROR, f"{entry.title} is not served: {error}. The old model is still serving")
            if old.entry.version == number:
                _adopt(draft, change, listed, number, old)
                draft.note_failure(old, error)
            else:
                _adopt(draft, change, listed, old.entry.version, old, draft.create(entry, error))
        draft.progress(change, candidate=None, reply=Reply(change, error))
    elif new.phase == "ready":
        _adopt(draft, change, listed, number, new)
        if serving and serving is not new and not (len(listed.eager) > 1 and serving.entry.version in listed.eager):
            draft.drain(serving)
        draft.progress(change, candidate=None, reply=Reply(change, model=draft.world.served(new)))
    elif new.phase == "on_disk":
        draft.start_import(new)
    elif new.phase == "importing":  # A model that runs on a primary device is not exchanged for one on a fallback.
        draft.progress(change, needs_primary=bool(serving and draft.world.served(serving).on_primary))


def _adopt(draft: Draft, change: Change, listed: Listed, default: str, *given: Version | None) -> None:
    """Take the folder's word for a model's versions, except for those that are `given`."""
    old = draft.state.models.get(listed.name) or Model(listed=listed, versions={}, default=default)
    known = {number: draft.state.versions[each] for number, each in old.versions.items()}
    versions = {each.entry.version: each.id for each in given if each}
    if given[0] and not given[0].is_broken:
        draft.note_failure(given[0], None)
    for number, entry in listed.versions.items():
        same = known[number] if number in known and known[number].entry == entry else None
        is_retried = same and same.is_broken and change.cause == "rescan"
        if number not in versions:
            versions[number] = same.id if same and not is_retried else draft.create(entry).id
    for number in listed.versions:
        if listed.promoted and number not in known and int(number) > int(listed.promoted) and number != default:
            held = f"is served only to requests that name it, because default_version is {listed.promoted}"
            draft.log(INFO, f"{listed.versions[number].title} {held}")
    model = replace(old, listed=listed, versions=versions, default=default, passed_over=old.still_passed_over(listed))
    if change.cause == "client":
        # Deleting a broken folder must not bring back the version that stood in for it, and was rolled back from.
        is_broken = listed.default in known and known[listed.default].is_broken
        passed_over = frozenset({listed.default, old.default} if is_broken else {listed.default}) - {default}
        model = replace(model, chosen=default if default != listed.default else None, passed_over=passed_over)
    draft.review_default(listed.name, model)
