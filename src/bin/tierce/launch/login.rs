//! Starts one host's agent, through ssh unless the host is the launcher's own, and waits for its greeting.

use super::{
    agent::AGENT_ARGUMENT,
    host::Host,
    output::MAX_LINE_BYTES,
    protocol::{BEAT, GREETING, VERSION},
    signals::WARNINGS,
};
use rustix::process::{Pid, Signal, kill_process_group};
use std::{
    ffi::OsString,
    io,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::Path,
    pin::pin,
    process::Stdio,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader},
    process::{Child, ChildStdin, ChildStdout, Command},
    sync::Semaphore,
    task::JoinHandle,
    time::{sleep, timeout},
};

/// A host is given up once neither it nor any other has greeted for this long. ssh gives up on
/// connecting before that.
const GREETING_PATIENCE: Duration = Duration::from_secs(15);
const SSH_OPTIONS: [&str; 5] = ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=8"];
/// Of what ssh or the agent wrote to standard error.
const COMPLAINT_BYTES: usize = 600;

/// An sshd starts to drop logins when ten are under way (`MaxStartups`), as at a jump host. So only this
/// many are tried again at once.
const MAX_RETRIES_AT_ONCE: usize = 8;
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(2);
/// What ssh says of a login that the server has dropped.
const DROPPED: [&str; 6] = [
    "exchange_identification",
    "banner exchange",
    "Connection closed",
    "Connection reset",
    "closed by remote host",
    "Session open refused",
];
/// It says the same after these, which another try would not mend.
const HOPELESS: [&str; 5] = [
    "Permission denied",
    "open failed",
    "Could not resolve",
    "connect to host",
    "Host key verification",
];

/// What the logins of one attempt share.
pub(super) struct Logins {
    greetings: AtomicUsize,
    retries: Semaphore,
}

impl Logins {
    pub fn new() -> Self {
        Self { greetings: AtomicUsize::new(0), retries: Semaphore::new(MAX_RETRIES_AT_ONCE) }
    }

    /// Returns once no host has greeted for a long time. It counts beats, so time in suspension is left out.
    async fn stall(&self) {
        let mut greetings = 0;
        let mut waited = Duration::ZERO;
        while waited < GREETING_PATIENCE {
            sleep(BEAT).await;
            let before = std::mem::replace(&mut greetings, self.greetings.load(Relaxed));
            waited = if before == greetings { waited + BEAT } else { Duration::ZERO };
        }
    }
}

/// The command that starts an agent.
pub(super) struct Login {
    pub words: Vec<OsString>,
    pub is_remote: bool,
}

fn quoted(text: &[u8]) -> Vec<u8> {
    [b"'", &text.split(|&byte| byte == b'\'').collect::<Vec<_>>().join(&br"'\''"[..])[..], b"'"]
        .concat()
}

impl Login {
    /// On `host` through `rsh` or ssh, or else here.
    pub fn new(host: Option<&Host>, rsh: Option<&str>, count_gpus: bool) -> io::Result<Self> {
        let own = std::env::current_exe()?;
        let arguments = [AGENT_ARGUMENT].into_iter().chain(count_gpus.then_some("--count-gpus"));
        let Some(host) = host else {
            let words = [own.into()].into_iter().chain(arguments.map(OsString::from)).collect();
            return Ok(Self { words, is_remote: false });
        };
        let mut words: Vec<String> = match rsh {
            None => ["ssh"].into_iter().chain(SSH_OPTIONS).map(String::from).collect(),
            Some(program) if Path::new(program).is_file() => vec![program.into()],
            Some(words) => ["sh", "-c", &format!("{words} \"$@\""), "rsh"].map(String::from).into(),
        };
        if let Some(port) = host.port {
            words.extend(["-p".into(), port.to_string()]);
        }
        words.extend(rsh.is_none().then(|| "--".into()));
        words.push(host.destination());

        // This much is read alike by every login shell.
        let arguments = arguments.collect::<Vec<_>>().join(" ");
        let script = format!(r#"test -x "$0" && exec "$0" {arguments}; exec tierce {arguments}"#);
        let script = quoted(script.as_bytes());
        let shell_line =
            [b"exec sh -c ", &script[..], b" ", &quoted(own.as_os_str().as_bytes())].concat();
        let words = words.into_iter().map(OsString::from).chain([OsString::from_vec(shell_line)]);
        Ok(Self { words: words.collect(), is_remote: true })
    }

    /// Returns an agent that has greeted, or else why there is none. A dropped login is tried again.
    pub async fn open(&self, others: &Logins) -> Result<Session, String> {
        let mut stall = pin!(others.stall());
        let mut _turn = None;
        let mut pause = Duration::from_millis(50);
        loop {
            let mut session = self
                .start()
                .map_err(|cause| format!("cannot start {:?}: {cause}", self.words[0]))?;
            let greeting = tokio::select! {
                greeting = session.await_greeting() => greeting,
                () = &mut stall => {
                    let problem = format!("no answer in {GREETING_PATIENCE:?}; is something asking for a password?");
                    return Err(session.close(Some(problem)).await.unwrap_or_default());
                }
            };
            let Err(problem) = greeting else {
                others.greetings.fetch_add(1, Relaxed);
                return Ok(session);
            };
            let problem = session.close(Some(problem)).await.unwrap_or_default();
            let says = |words: &[&str]| words.iter().any(|words| problem.contains(words));
            if !self.is_remote || !says(&DROPPED) || says(&HOPELESS) {
                return Err(problem);
            }

            _turn = None;
            // Logins that were dropped together must not come back together.
            let jitter = f64::from(getrandom::u32().unwrap_or(0)) / f64::from(u32::MAX);
            let await_turn = async {
                sleep(pause.mul_f64(0.5 + jitter)).await;
                others.retries.acquire().await.ok()
            };
            tokio::select! {
                turn = await_turn => _turn = turn,
                () = &mut stall => return Err(problem),
            }
            pause = LONGEST_RETRY_PAUSE.min(2 * pause);
        }
    }

    /// In a session of its own, it has no terminal to ask for a password on, and no Ctrl-C from one. A
    /// scheduler may signal every process of a job, and ssh must outlast that for the ranks to get their
    /// grace.
    #[allow(unsafe_code)]
    fn start(&self) -> io::Result<Session> {
        let mut command = Command::new(&self.words[0]);
        command
            .args(&self.words[1..])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command.kill_on_drop(self.is_remote).env("SSH_ASKPASS_REQUIRE", "never");
        // SAFETY: `setsid` and `signal` are safe after a fork.
        unsafe {
            command.pre_exec(|| {
                for signal in WARNINGS.into_iter().chain([Signal::TERM, Signal::INT]) {
                    libc::signal(signal.as_raw(), libc::SIG_IGN);
                }
                Ok(rustix::process::setsid().map(drop)?)
            })
        };
        let mut child = command.spawn()?;
        let missing = || io::Error::other("it has no pipes");
        Ok(Session {
            input: child.stdin.take(),
            output: BufReader::with_capacity(1 << 16, child.stdout.take().ok_or_else(missing)?),
            complaint: tokio::spawn(last_words(child.stderr.take().ok_or_else(missing)?)),
            child,
            is_remote: self.is_remote,
        })
    }
}

/// The process behind which an agent runs. Dropping it hangs up, and the agent then kills its ranks.
pub(super) struct Session {
    pub input: Option<ChildStdin>,
    pub output: BufReader<ChildStdout>,
    child: Child,
    complaint: JoinHandle<String>,
    is_remote: bool,
}

impl Session {
    async fn await_greeting(&mut self) -> Result<(), String> {
        let mut text = Vec::new();
        while read_line(&mut self.output, &mut text).await {
            if let Some(version) = text.strip_prefix(GREETING.as_bytes()) {
                return match String::from_utf8_lossy(version).trim() {
                    VERSION => Ok(()),
                    other => {
                        Err(format!("it has tierce {other:?}: install version {VERSION} there"))
                    }
                };
            }
        }
        Err("tierce did not start there".into())
    }

    /// Returns what went wrong, with the process's own words. That is `problem`, or else how it ended.
    pub async fn close(mut self, problem: Option<String>) -> Option<String> {
        self.input = None;
        let status = timeout(BEAT, self.child.wait()).await.ok().and_then(Result::ok);
        if let Some(group) = self.child.id().and_then(|id| Pid::from_raw(id as i32))
            && self.is_remote
        {
            let _ = kill_process_group(group, Signal::KILL);
        }
        let complaint =
            timeout(BEAT, self.complaint).await.ok().and_then(Result::ok).unwrap_or_default();
        let what = if self.is_remote { "the connection to its agent" } else { "its agent" };
        let ending = status
            .filter(|status| !status.success())
            .map(|status| format!("{what} ended with {status}"));
        let problem = problem.or(ending)?;
        Some(if complaint.is_empty() { problem } else { format!("{problem}: {complaint}") })
    }
}

/// Returns false at the end of the output.
pub(super) async fn read_line(output: &mut BufReader<ChildStdout>, text: &mut Vec<u8>) -> bool {
    text.clear();
    output.take(4 * MAX_LINE_BYTES as u64).read_until(b'\n', text).await.is_ok_and(|read| read > 0)
}

/// The end of what it says, on one line.
async fn last_words(mut errors: impl AsyncRead + Unpin) -> String {
    let mut text = Vec::new();
    while errors.read_buf(&mut text).await.is_ok_and(|read| read > 0) {
        text.drain(..text.len().saturating_sub(COMPLAINT_BYTES));
    }
    let text = String::from_utf8_lossy(&text).replace(char::is_control, " ");
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
