//! The launcher's connection to one host's agent.

use super::{
    agent::AGENT_ARGUMENT,
    output::{MAX_LINE_BYTES, Outlets},
    protocol::{BEAT, GREETING, Order, Report, VERSION, line},
};
use std::{
    ffi::OsString,
    io,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::Path,
    process::Stdio,
    sync::Arc,
    time::Duration,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, ChildStdout, Command},
    sync::mpsc::{UnboundedReceiver, UnboundedSender},
    time::timeout,
};

/// How long a host has to greet. ssh gives up on connecting before that.
const GREETING_PATIENCE: Duration = Duration::from_secs(15);
const SSH_OPTIONS: [&str; 6] = ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=8", "--"];
/// Of what ssh or the agent wrote to standard error.
const COMPLAINT_BYTES: usize = 600;

pub(super) enum Event {
    Report(Report),
    /// With why, if the agent did not end of its own accord.
    Closed(Option<String>),
    /// Nobody reads the launcher's output any more.
    OutputClosed,
}

fn quoted(text: &[u8]) -> Vec<u8> {
    [b"'", &text.split(|&byte| byte == b'\'').collect::<Vec<_>>().join(&br"'\''"[..])[..], b"'"]
        .concat()
}

/// The words that start an agent: on `host` through `rsh` or ssh, or else here.
pub(super) fn agent_command(
    host: Option<&str>,
    rsh: Option<&str>,
    count_gpus: bool,
) -> io::Result<Vec<OsString>> {
    let own = std::env::current_exe()?;
    let arguments = [AGENT_ARGUMENT].into_iter().chain(count_gpus.then_some("--count-gpus"));
    let Some(host) = host else {
        return Ok([own.into()].into_iter().chain(arguments.map(OsString::from)).collect());
    };
    // This much is read alike by every login shell.
    let arguments = arguments.collect::<Vec<_>>().join(" ");
    let script = format!(r#"test -x "$0" && exec "$0" {arguments}; exec tierce {arguments}"#);
    let shell_line =
        [b"exec sh -c ", &quoted(script.as_bytes())[..], b" ", &quoted(own.as_os_str().as_bytes())]
            .concat();
    let start: Vec<String> = match rsh {
        None => ["ssh"].into_iter().chain(SSH_OPTIONS).map(String::from).collect(),
        Some(program) if Path::new(program).is_file() => vec![program.into()],
        Some(words) => ["sh", "-c", &format!("{words} \"$@\""), "rsh"].map(String::from).into(),
    };
    Ok(start
        .into_iter()
        .map(OsString::from)
        .chain([host.into(), OsString::from_vec(shell_line)])
        .collect())
}

pub(super) struct Connection {
    pub host: usize,
    pub events: UnboundedSender<(usize, Event)>,
    pub outlets: Arc<Outlets>,
    /// The silence after which the host is lost, if a network lies between.
    pub patience: Option<Duration>,
}

impl Connection {
    /// Lasts as long as the agent. Dropping it hangs up, and the agent then kills its ranks.
    pub async fn run(self, words: Vec<OsString>, orders: UnboundedReceiver<Order>) {
        let problem = match start(&words, self.patience.is_some()) {
            Ok(child) => self.converse(child, orders).await,
            Err(cause) => Some(format!("cannot start {:?}: {cause}", words[0])),
        };
        let _ = self.events.send((self.host, Event::Closed(problem)));
    }

    async fn converse(&self, mut child: Child, orders: UnboundedReceiver<Order>) -> Option<String> {
        let input = child.stdin.take()?;
        let output = child.stdout.take()?;
        let errors = child.stderr.take()?;
        let complaint = tokio::spawn(last_words(errors));
        let heard = tokio::select! {
            heard = self.listen(output) => heard,
            never = speak(input, orders) => never,
        };
        let status = timeout(BEAT, child.wait()).await.ok().and_then(Result::ok);
        if status.is_none() && self.patience.is_some() {
            let group = child.id().and_then(|id| rustix::process::Pid::from_raw(id as i32));
            group.map(|group| {
                rustix::process::kill_process_group(group, rustix::process::Signal::KILL)
            });
        }
        let complaint =
            timeout(BEAT, complaint).await.ok().and_then(Result::ok).unwrap_or_default();
        let ending = status
            .filter(|status| !status.success())
            .map(|status| format!("the connection ended with {status}"));
        let problem = heard.err().or(ending)?;
        Some(if complaint.is_empty() { problem } else { format!("{problem}: {complaint}") })
    }

    async fn listen(&self, output: ChildStdout) -> Result<(), String> {
        let mut output = BufReader::with_capacity(1 << 16, output);
        let mut text = Vec::new();
        let greeting = async {
            while read_line(&mut output, &mut text).await {
                if let Some(version) = text.strip_prefix(GREETING.as_bytes()) {
                    return Some(String::from_utf8_lossy(version).trim().to_owned());
                }
            }
            None
        };
        match timeout(GREETING_PATIENCE, greeting).await {
            Ok(Some(version)) if version == VERSION => {}
            Ok(Some(other)) => {
                return Err(format!("it has tierce {other:?}: install version {VERSION} there"));
            }
            Ok(None) => return Err("tierce did not start there".into()),
            Err(_) => {
                return Err(format!(
                    "no answer in {GREETING_PATIENCE:?}; is something asking for a password?"
                ));
            }
        }
        let mut batch = self.outlets.batch();
        let mut is_working = false;
        loop {
            // An agent beats once it has ranks. Before that, it may be waiting for a GPU's driver.
            let patience = self.patience.map_or(Duration::MAX, |p| {
                if is_working { p } else { p.max(4 * GREETING_PATIENCE) }
            });
            let is_buffered = output.buffer().contains(&b'\n');
            if !is_buffered && !batch.flush().await {
                let _ = self.events.send((self.host, Event::OutputClosed));
            }
            let read = read_line(&mut output, &mut text);
            let more = if is_buffered { Ok(read.await) } else { timeout(patience, read).await };
            if !more.map_err(|_| format!("it was silent for {patience:?} (TIERCE_PEER_TIMEOUT)"))? {
                return Ok(());
            }
            match text.split_first() {
                Some((b'!', report)) => {
                    let report = serde_json::from_slice(report)
                        .map_err(|cause| format!("its agent makes no sense: {cause}"))?;
                    is_working |= matches!(report, Report::Beat);
                    let _ = self.events.send((self.host, Event::Report(report)));
                }
                _ => {
                    batch.add(&text).map_err(|cause| format!("cannot keep its output: {cause}"))?
                }
            }
        }
    }
}

/// In a session of its own, it has no terminal to ask for a password on, and no Ctrl-C from one.
#[allow(unsafe_code)]
fn start(words: &[OsString], is_remote: bool) -> io::Result<Child> {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.kill_on_drop(is_remote).env("SSH_ASKPASS_REQUIRE", "never");
    // SAFETY: `setsid` is safe after a fork.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    command.spawn()
}

async fn read_line(output: &mut BufReader<ChildStdout>, text: &mut Vec<u8>) -> bool {
    text.clear();
    output.take(4 * MAX_LINE_BYTES as u64).read_until(b'\n', text).await.is_ok_and(|read| read > 0)
}

/// Never ends. A write that fails is left for the reader to explain.
async fn speak<T>(mut input: ChildStdin, mut orders: UnboundedReceiver<Order>) -> T {
    let mut next = orders.recv().await;
    while let Some(order) = next
        && input.write_all(&line("", &order)).await.is_ok()
    {
        next = timeout(BEAT, orders.recv()).await.unwrap_or(Some(Order::Beat));
    }
    drop(input);
    std::future::pending().await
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
