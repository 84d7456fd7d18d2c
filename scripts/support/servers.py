"""How to start Debian's servers, each in a directory of their own."""
import pathlib
from collections.abc import Sequence

POSTGRESQL = "/usr/lib/postgresql/15/bin"
NOBODY = 65534
# Every connection starts on the kernel, and applications send at full speed from the start.
OFFLOADED_BELOW = 0.1


def as_user(user: int, group: int) -> list[str]:
    """To put before a command. It needs no privilege, and the caller's files stay readable."""
    return ["unshare", f"--map-user={user}", f"--map-group={group}"]


def nginx_configuration(prefix: pathlib.Path, workers: int, http: str) -> str:
    """The names of nginx's own files start with `prefix`."""
    temporary = "".join(f"{kind}_temp_path {prefix}-{kind}; "
                        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    return f"""
        daemon off; worker_processes {workers}; pid {prefix}.pid; error_log stderr warn;
        events {{}}
        http {{
            {temporary}
            access_log off; keepalive_requests 1000000;
            {http}
        }}"""


def nginx_command(configuration: pathlib.Path) -> list[object]:
    return ["/usr/sbin/nginx", "-e", "stderr", "-c", configuration]


def apache_configuration(directory: pathlib.Path, address: str, port: int) -> str:
    """The event module with its defaults, serving the files of `directory`."""
    modules = "\n".join(f"LoadModule {name}_module /usr/lib/apache2/modules/mod_{name}.so"
                        for name in ("mpm_event", "authz_core"))
    return f"""{modules}
        ServerName test
        Listen {address}:{port}
        DocumentRoot {directory}
        PidFile {directory}/apache.pid
        ErrorLog "|/bin/cat"
        User #{NOBODY}
        Group #{NOBODY}
        """


def apache_command(configuration: pathlib.Path) -> list[object]:
    return ["/usr/sbin/apache2", "-D", "FOREGROUND", "-f", configuration]


def mariadb_install_command(data: pathlib.Path) -> list[object]:
    return ["mariadb-install-db", "--no-defaults", f"--datadir={data}", "--skip-test-db",
            "--auth-root-authentication-method=normal"]


def mariadb_command(address: str, port: int, data: pathlib.Path) -> list[object]:
    """It asks for no password, so it is only for a private network namespace."""
    return ["/usr/sbin/mariadbd", "--no-defaults", f"--datadir={data}", f"--socket={data}/socket",
            f"--bind-address={address}", f"--port={port}", "--skip-grant-tables",
            "--max-connections=1000"]


def sysbench_command(script: str, where: Sequence[str]) -> list[object]:
    return ["sysbench", script, "--mysql-user=root", "--mysql-db=mysql", *where]


def redis_command(address: str, port: int, directory: pathlib.Path) -> list[object]:
    return ["redis-server", "--bind", address, "--port", port, "--dir", directory, "--save", ""]


def initdb_command(data: pathlib.Path) -> list[object]:
    return [f"{POSTGRESQL}/initdb", "--no-sync", "--no-locale", "--username=postgres", data]


def postgres_command(address: str, port: int, data: pathlib.Path) -> list[object]:
    return [f"{POSTGRESQL}/postgres", "-D", data, "-h", address, "-p", port, "-k", "", "-F"]
