"""The route through which agents agree on one commit for a git workdir."""

from dataclasses import replace
from typing import Annotated

from django.http import HttpRequest
from ninja import Path, Router

from jobs.models import Submission
from jobs.storage.api.uploads import WorkerToken
from pools.models import Worker
from skyweb.base.database import writing
from skyweb.base.db.json_dedup import pack
from skyweb.base.db.json_values import to_json
from skyweb.base.errors import NotFound
from skyweb.base.web.fields import Id
from skyweb.protocol import LIVE

router = Router()
Commit = Annotated[str, Path(pattern="^[0-9a-f]{40,64}$")]


@router.post("/agent/commits/{allocation}/{commit}", auth=WorkerToken(), include_in_schema=False)
def settle_commit(request: HttpRequest, allocation: Id, commit: Commit) -> dict[str, str]:
    """Fixes a git workdir's branch or tag at the first commit that any worker reports, and returns that commit.

    Every node, attempt and retry then uses that commit, and so does each stage that names the same branch or tag.
    """
    worker: Worker = request.auth  # type: ignore[attr-defined]
    with writing(wake=None):
        if not (live := worker.allocations.filter(id=allocation, observed__in=LIVE).first()):
            raise NotFound("This worker has no such job.")
        holder = live.task.job.submission if live.task else live.pool_version
        if not holder or not (source := holder.spec.tasks[live.task.stage if live.task else 0].git):
            return {"commit": commit}
        if source.commit:
            return {"commit": source.commit}
        if isinstance(holder, Submission) and not any(each.git and each.git.commit for each in holder.spec.tasks):
            Submission.objects.filter(id=holder.id).update(git_commit=commit)
        settled = replace(source, commit=commit)
        tasks = tuple(replace(each, git=settled) if each.git == source else each for each in holder.spec.tasks)
        holder.spec_json = pack(to_json(replace(holder.spec, tasks=tasks)))
        holder.save(update_fields=["spec_json"])
    return {"commit": commit}
