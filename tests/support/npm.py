"""Installs the locked dependencies of the repository's Node.js packages."""

import fcntl
import subprocess


def install_dependencies(package_directory):
    """Run `npm ci`, unless the installed tree is newer than the lock file."""
    lock_path = package_directory / "package-lock.json"
    marker = package_directory / "node_modules" / ".package-lock.json"
    with lock_path.open() as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)  # Test processes may run this concurrently.
        if not marker.exists() or marker.stat().st_mtime < lock_path.stat().st_mtime:
            command = ["npm", "ci", "--no-audit", "--no-fund"]
            subprocess.run(command, cwd=package_directory, check=True)
