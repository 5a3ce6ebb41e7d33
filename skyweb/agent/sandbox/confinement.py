"""Confines a sandbox's init process with all that its worker has: mounts, Landlock and seccomp."""

from collections.abc import Sequence

from skyweb.agent.sandbox import ipc, landlock, namespaces, seccomp
from skyweb.agent.sandbox.layout import HOME, Bind, Layout
from skyweb.agent.sandbox.policy import policy_for
from skyweb.agent.sandbox.system_layer import SystemLayer
from skyweb.agent.sandbox.view import View, keep_mounted
from skyweb.agent.system import linux
from skyweb.agent.system.commands import Unavailable
from skyweb.agent.system.settings import JOB_FOLDER, WorkerSettings
from skyweb.protocol import Assignment


class Confinement:
    """Creating it confines this process for good. It then serves one job at a time, from `admit` to `release`.

    The arguments are those of `Init`.
    """

    def __init__(
        self, settings: WorkerSettings, assignment: Assignment, binds: Sequence[Bind], root: int, has_layer: bool
    ) -> None:
        self.has_job = False
        self.domain: landlock.Domain | None = None  # The current job's, if Landlock is used.
        self._binds, self._has_layer = binds, has_layer
        self._view: View | None = None
        self._leftovers: ipc.Leftovers | None = None
        if settings.sandbox.mounts:
            policy = policy_for(settings, assignment)
            keep_mounted(policy, root)
            layer = SystemLayer(settings, assignment, policy) if has_layer else None
            self._view = View(settings, policy, settings.sandbox.pids, layer)
            if settings.sandbox.system_layer and not (layer or assignment.owns_machine):
                self._view.cover_sudo()
            self._leftovers = ipc.Leftovers(JOB_FOLDER)
            if not assignment.owns_machine:
                seccomp.refuse_keyrings_and_clone3()
            if assignment.home != "user":
                self._view.set_home(HOME)
            # With a mount of its own, a job could put a file at /etc/sudoers.
            if not assignment.owns_machine or layer or any(bind.destination.startswith("/etc/") for bind in binds):
                linux.forbid_new_privileges()
        self._landlock = landlock.Rules(settings, assignment)
        if self._landlock.is_used and not self._view and not assignment.owns_machine:
            linux.forbid_new_privileges()
            seccomp.refuse_keyrings_and_clone3()

    def admit(self, layout: Layout) -> None:
        """Opens a job's folders and data. Raises Unavailable if the fault is in a mount that the task asked for."""
        if self._view:
            self._view.attach(layout)
            try:
                self._view.bind(self._binds, layout)
            except (OSError, ValueError) as error:
                raise Unavailable(namespaces.describe(error)) from None
        self.domain = self._landlock.admit(layout, self._binds)
        self.has_job = True

    def release(self) -> bool:
        """Call it when the job's last process has ended. Returns whether another job may be admitted."""
        if self._binds or self._has_layer or (self._leftovers and self._leftovers.exist()):
            return False
        if self._view:
            self._view.release()
        self.has_job = False
        return True
