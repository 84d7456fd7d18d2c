"""OpenSSH, vsftpd, rsync, socat and git: servers that fork for each connection."""
import os
import pwd
import random
import signal

from stage import MIB, RATE_LIMIT, SERVER, Sample, Stage, require_equal
from support.process import run
from support.workloads import PORT

# As root, sshd needs a directory that only Debian's service makes.
WITH_PRIVATE_RUN = ("unshare", "--mount", "sh", "-c",
                    'mount -t tmpfs -o mode=755 run /run && mkdir /run/sshd && exec "$@"', "-")


def check_openssh(stage: Stage, *sshd_options: str) -> None:
    sample, copy = stage.sample("sample", 256 * MIB), stage.directory / "copy"
    host_key, user_key = stage.directory / "host", stage.directory / "user"
    for key in (host_key, user_key):
        run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key])
    known = stage.write("known", f"[{SERVER}]:{PORT} {host_key.with_suffix('.pub').read_text()}")
    server_options = stage.write("sshd_config", f"""
        ListenAddress {SERVER}:{PORT}
        HostKey {host_key}
        AuthorizedKeysFile {user_key}.pub
        AuthenticationMethods publickey
        StrictModes no
        PidFile none
        Subsystem sftp internal-sftp\n""")
    client_options = stage.write("ssh_config", f"""
        User {pwd.getpwuid(os.geteuid()).pw_name}
        Port {PORT}
        IdentityFile {user_key}
        IdentityAgent none
        UserKnownHostsFile {known}
        BatchMode yes\n""")
    server = stage.serve(*(WITH_PRIVATE_RUN if os.geteuid() == 0 else ()),
                         "/usr/sbin/sshd", *sshd_options, "-D", "-e", "-f", server_options)
    with stage.measure("scp up and down") as traffic:
        for ends in ((sample.path, f"{SERVER}:{copy}"), (f"{SERVER}:{sample.path}", copy)):
            stage.run("scp", "-F", client_options, *ends)
            sample.require_copy(copy)
            traffic.payload += sample.size
    stage.stop(server)


def openssh(stage: Stage) -> None:
    check_openssh(stage)


def openssh_without_exec(stage: Stage) -> None:
    """The child that enters the seccomp sandbox then has the listener's library state."""
    check_openssh(stage, "-r")


def vsftpd(stage: Stage) -> None:
    """Its children come from a raw clone, into new namespaces, and install seccomp filters."""
    root, empty = stage.directory / "root", stage.directory / "empty"
    for directory, mode in ((root, 0o755), (empty, 0o755), (root / "inbox", 0o777)):
        directory.mkdir()
        directory.chmod(mode)
    sample, copy = stage.sample("root/sample", 64 * MIB), stage.directory / "copy"
    unprivileged = {} if os.geteuid() == 0 else {"run_as_launching_user": "YES"}
    options = {"listen": "YES", "listen_address": SERVER, "listen_port": PORT,
               "anonymous_enable": "YES", "ftp_username": "daemon", "anon_root": root,
               "secure_chroot_dir": empty, "write_enable": "YES", "anon_upload_enable": "YES",
               "anon_umask": "022", **unprivileged}
    configuration = stage.write("vsftpd.conf",
                                "".join(f"{name}={value}\n" for name, value in options.items()))
    server = stage.serve("/usr/sbin/vsftpd", configuration)
    curl, site = ("curl", "--silent", "--show-error"), f"ftp://{SERVER}:{PORT}"
    for what, mode in (("passive", "--ftp-pasv"), ("active", "--ftp-port=-")):
        with stage.measure(f"down and up, in {what} mode", offloaded=False) as traffic:
            stage.run(*curl, *mode.split("="), "--output", copy, f"{site}/sample")
            sample.require_copy(copy)
            stage.run(*curl, *mode.split("="), "--upload-file", sample.path, f"{site}/inbox/copy")
            sample.require_copy(root / "inbox" / "copy")
            traffic.payload = 2 * sample.size
    stage.stop(server, status=-signal.SIGTERM)


def rsync(stage: Stage) -> None:
    sample = stage.sample("sample", 256 * MIB)
    inbox = stage.directory / "inbox"
    inbox.mkdir()
    inbox.chmod(0o777)
    configuration = stage.write("rsyncd.conf", f"""
        use chroot = no
        reverse lookup = no
        log file = {stage.directory}/rsyncd.log
        [files]
        path = {stage.directory}
        read only = no\n""")
    server = stage.serve("rsync", "--daemon", "--no-detach", f"--config={configuration}",
                         f"--address={SERVER}", f"--port={PORT}")
    client = ("rsync", f"--bwlimit={RATE_LIMIT}")
    module = f"rsync://{SERVER}:{PORT}/files"
    for what, ends in (("a large file from the daemon", (f"{module}/sample", inbox)),
                       ("a large file to the daemon", (sample.path, f"{module}/inbox/"))):
        with stage.measure(what) as traffic:
            stage.run(*client, *ends)
            sample.require_copy(inbox / "sample")
            traffic.payload = sample.size

    (stage.directory / "tree").mkdir()
    (stage.directory / "tree").chmod(0o755)
    files = [stage.sample(f"tree/{number}", 64 << 10) for number in range(2000)]
    with stage.measure("2,000 small files from the daemon") as traffic:
        stage.run(*client, "--recursive", f"{module}/tree/", inbox)
        for file in files:
            file.require_copy(inbox / file.path.name)
            traffic.payload += file.size
    stage.stop(server)


def socat(stage: Stage) -> None:
    sample = stage.sample("sample", 128 * MIB)
    patient = ("socat", "-t", 120)
    for port, (what, handler) in enumerate((
            ("fork, with a program behind it", "EXEC:sha256sum"),
            ("fork, with the socket as its stdin", "EXEC:sha256sum,nofork")), PORT):
        server = stage.serve(*patient, f"TCP-LISTEN:{port},bind={SERVER},fork", handler, port=port)
        with stage.measure(what) as traffic:
            clients = [stage.start(*patient, f"OPEN:{sample.path},rdonly!!STDOUT",
                                   f"TCP:{SERVER}:{port}") for _ in range(3)]
            for client in clients:
                require_equal(client.finish(), f"{sample.digest}  -", "the server's digest")
                traffic.payload += sample.size
        stage.stop(server, status=128 + signal.SIGTERM)


def git(stage: Stage) -> None:
    """The daemon gives the socket to a new program, which starts upload-pack on it in turn."""
    os.environ.update(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_SYSTEM=os.devnull)
    origin, clone = stage.directory / "origin", stage.directory / "clone"
    run(["git", "init", "--quiet", "--initial-branch=main", origin])
    # Unlike a sample, these do not compress, so their size is what has to be sent.
    files = [origin / str(number) for number in range(64)]
    for file in files:
        file.write_bytes(random.Random(file.name).randbytes(MIB))
    in_origin = ("git", "-C", origin, "-c", "user.name=test", "-c", "user.email=test@localhost")
    run([*in_origin, "add", "."])
    run([*in_origin, "commit", "--quiet", "--message=files"])
    server = stage.serve("git", "daemon", "--export-all", f"--base-path={stage.directory}",
                         f"--listen={SERVER}", f"--port={PORT}")
    with stage.measure("a clone from the daemon") as traffic:
        stage.run("git", "clone", "--quiet", f"git://{SERVER}:{PORT}/origin", clone)
        for file in files:
            Sample(file, MIB).require_copy(clone / file.name)
            traffic.payload += MIB
    server.require_running()
    require_equal(server.output, "", "the daemon's output")


APPLICATIONS = (openssh, openssh_without_exec, vsftpd, rsync, socat, git)
