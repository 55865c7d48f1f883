"""The `__main__.py` of raytop.pyz. Python 2 must be able to parse it, to say what is wrong.

Python keeps no bytecode for a zip archive, and compiling takes longer than a whole `--once`. So the
first run writes one compiled archive to the user's cache folder, and later runs import from that.
"""

import os
import sys

# build.py fills these in: a digest of the contents, and the folders for 3.6, 3.7 and so on.
BUILD = ""
FOLDERS = []


def chosen_set():
    if sys.version_info < (3, 10):
        try:
            from ssl import OPENSSL_VERSION_INFO
        except ImportError:
            return 0
        if OPENSSL_VERSION_INFO < (1, 1, 1):  # as on CentOS 7; urllib3 2 refuses to load there
            return 0
    return min(sys.version_info[1] - 6, len(FOLDERS) - 1)


def is_private(path):
    status = os.stat(path)
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def write_compiled(archive, folders, file):
    import importlib.util
    import marshal
    import warnings
    import zipfile

    header = importlib.util.MAGIC_NUMBER + bytes(8 if sys.version_info < (3, 7) else 12)
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(file, "w") as compiled:
        for folder in folders:
            for path in source.namelist():
                if not path.startswith(folder + "/"):
                    continue
                name, data = path[len(folder) + 1 :], source.read(path)
                if name.endswith(".py"):
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore")
                        code = compile(data, os.path.join(archive, path), "exec", optimize=0)
                    name, data = name + "c", header + marshal.dumps(code)
                compiled.writestr(name, data)


def cached(archive, number):
    """The compiled archive's path, or None where there is no safe place for one."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.path.join(home, "raytop")
    path = os.path.join(
        folder,
        "-".join([BUILD, sys.implementation.cache_tag, hex(sys.hexversion), str(number)]) + ".zip",
    )
    if not os.path.isabs(path):
        return None
    if not os.path.exists(path) and not sys.dont_write_bytecode:
        import tempfile

        os.makedirs(folder, 0o700, exist_ok=True)
        if not is_private(folder):
            return None
        handle, partial = tempfile.mkstemp(dir=folder)
        try:
            with os.fdopen(handle, "wb") as file:
                write_compiled(archive, FOLDERS[number], file)
                file.flush()
                os.fsync(handle)
            os.replace(partial, path)
        except BaseException:
            os.unlink(partial)
            raise
    return path if is_private(folder) and is_private(path) else None


def search_path():
    import zipimport

    archive, number = os.path.abspath(os.path.dirname(__file__)), chosen_set()
    try:
        path = cached(archive, number)
        if path:
            try:
                zipimport.zipimporter(path)
            except (ImportError, EOFError):  # damaged: the next run writes it again
                os.unlink(path)
            else:
                return [path]
    except OSError:  # no home, a read-only one or a full one: slower, and as correct
        pass
    return [os.path.join(archive, folder) for folder in FOLDERS[number]]


def make_imports_wait():
    """Before 3.10, a thread gets a half-run module that another is importing from an archive."""
    import zipimport

    class Importer(zipimport.zipimporter):
        def create_module(self, spec):
            return None

        def exec_module(self, module):
            exec(self.get_code(module.__name__), module.__dict__)

    sys.path_hooks.insert(0, Importer)


def main():
    if sys.version_info < (3, 6):
        sys.exit("raytop needs Python 3.6 or newer: try `python3 raytop.pyz`")
    try:
        sys.path[:1] = search_path()
        if sys.version_info < (3, 10):
            make_imports_wait()
        # requests prefers a chardet that the machine has, and then warns about its version.
        sys.modules["chardet"] = None
        from raytop.cli import run
    except KeyboardInterrupt:
        sys.exit(130)
    run()


main()
