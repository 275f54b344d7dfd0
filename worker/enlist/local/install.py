"""Fetch a server's programs from conda-forge into the user's cache, once."""

import asyncio
import os
import re
import shutil
import stat
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from enlist.errors import EnlistError, InputError, install_extra
from enlist.local.process import Process


class Release(NamedTuple):
    title: str
    package: str
    version: str
    variable: str


POSTGRES = Release("PostgreSQL", "postgresql", "18.6", "ENLIST_LOCAL_POSTGRES")
RABBITMQ = Release("RabbitMQ", "rabbitmq-server", "4.2.5", "ENLIST_LOCAL_RABBITMQ")


def programs(release: Release) -> Path:
    """The folder of the release's programs. Only the first call uses the network."""
    if not all(map(find_spec, ["rattler", "platformdirs", "filelock"])):
        raise InputError(f"Private servers are not installed. {install_extra('local')}")
    from filelock import FileLock

    version = os.environ.get(release.variable) or release.version
    if not re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,4}){0,3}", version):
        raise InputError(
            f"{release.variable} is {version!r}. Give a version, such as {release.version}."
        )
    prefix = cache() / f"{release.package}-{version}"
    # Written last, so that whatever an interrupted run left behind counts for nothing.
    complete = prefix / "complete"
    if not complete.exists():
        try:
            _make_public(prefix.parent)
            with FileLock(f"{prefix}.lock"):
                if not complete.exists():
                    _fetch(release, version, prefix)
                    complete.touch()
        except OSError as error:
            raise EnlistError(
                f"Cannot install {release.title} in {prefix}: {error.strerror}. "
                "Set XDG_CACHE_HOME to a folder that you can write to."
            ) from error
    return prefix / "bin"


def cache() -> Path:
    import platformdirs

    own = platformdirs.user_cache_path("enlist")
    # Root runs PostgreSQL as another user, to whom root's home is usually closed.
    folders = filter(Path.exists, own.resolve().parents)
    if os.geteuid() == 0 and not all(each.stat().st_mode & stat.S_IXOTH for each in folders):
        return platformdirs.site_cache_path("enlist")
    return own


def _make_public(folder: Path) -> None:
    """Create what is missing of `folder`, readable by that other user whatever the umask."""
    if not folder.exists():
        _make_public(folder.parent)
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)


def _fetch(release: Release, version: str, prefix: Path) -> None:
    print(f"Fetching {release.title} {version} into {prefix}, once.", file=sys.stderr)
    # Scripts get the prefix written into them, so it cannot be built elsewhere and then moved.
    shutil.rmtree(prefix, ignore_errors=True)
    _make_public(prefix)
    # In a process of its own, since rattler's threads cannot be interrupted.
    command = [sys.executable, "-P", "-m", __name__, f"{release.package} {version}.*", str(prefix)]
    try:
        Process(command, log=None, umask=0o022).finish()
    except EnlistError as error:
        report = prefix / "error"
        cause = report.read_text() if report.exists() else "the download was cut short"
        raise EnlistError(
            f"Cannot fetch {release.title} {version} from conda-forge: {cause}\n"
            f"Check the network and try again, or choose a version with {release.variable}."
        ) from error


async def _install(spec: str, prefix: Path) -> None:
    import rattler
    from rich.console import Console
    from rich.progress import Progress

    downloads = prefix / "downloads"
    with Progress(console=Console(stderr=True)) as progress:
        bar = progress.add_task(spec.removesuffix(".*"), total=None)

        class Reporter(rattler.InstallerReporter):
            def on_link_complete(self, index: int) -> None:
                progress.advance(bar)

        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        progress.update(bar, total=len(records))
        reporter = Reporter()  # type: ignore[abstract]  # the other events do nothing
        await rattler.install(records, prefix, cache_dir=downloads, reporter=reporter)
    shutil.rmtree(downloads)


if __name__ == "__main__":
    try:
        asyncio.run(_install(sys.argv[1], Path(sys.argv[2])))
    except Exception as failure:  # rattler's errors share no narrower base
        Path(sys.argv[2], "error").write_text(str(failure).strip())
        os._exit(1)
    os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
