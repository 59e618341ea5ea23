"""Check that no user other than root and the process's own can modify a cache file."""

import grp
import os
import pwd
import stat
from contextlib import suppress
from pathlib import Path


def is_trusted_user(uid: int) -> bool:
    """Return whether `uid` is this user or root, which has another uid in a user namespace."""
    return uid in (0, os.geteuid()) or uid == os.stat("/").st_uid


def find_untrusted_writer(path: Path, root: Path) -> str | None:
    """Describe who else can write `path` or a directory or link that leads to it, or return None.

    Args:
        path: The file or directory to check.
        root: The cache directory. The rules for its ancestors are less strict.

    Raises:
        OSError: If `path` does not exist.
    """
    for component in reversed([path, *path.parents]):
        status, link_status = component.stat(), component.lstat()
        if stat.S_ISLNK(link_status.st_mode):
            target = component.parent.resolve() / component.readlink()
            if writer := find_untrusted_writer(target, root):
                return writer
        for uid in link_status.st_uid, status.st_uid:
            if not is_trusted_user(uid):
                return f"user {uid} can write {component}"
        is_ancestor, mode = not component.is_relative_to(root), status.st_mode
        # The sticky bit, as on /tmp, stops other users from replacing an entry they do not own.
        if is_ancestor and mode & stat.S_ISVTX:
            continue
        if mode & stat.S_IWOTH:
            return f"any user can write {component}"
        if mode & stat.S_IWGRP and not (is_ancestor and _is_trusted_group(component, status)):
            return f"group {status.st_gid} can write {component}"
    return None


def _is_trusted_group(directory: Path, status: os.stat_result) -> bool:
    """Return whether the group write permission of `directory` is only the result of umask 002.

    Inside the home directory the primary group may be shared. A member could then rename the cache,
    but a replacement would have another owner and be rejected.
    """
    if status.st_gid not in (0, os.getegid()):
        return False
    with suppress(OSError):  # With an ACL, the group bits are the mask for its named users too.
        if "system.posix_acl_access" in os.listxattr(directory):
            return False
    if directory.resolve().is_relative_to(os.path.realpath(os.path.expanduser("~"))):
        return True
    members: list[str] = []
    with suppress(KeyError):
        members = grp.getgrgid(status.st_gid).gr_mem
    users = (u for u in pwd.getpwall() if u.pw_gid == status.st_gid or u.pw_name in members)
    return all(is_trusted_user(user.pw_uid) for user in users)
