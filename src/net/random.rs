//! Challenges, tokens and names that nobody can guess.

pub(crate) fn random() -> u64 {
    // Linux gives randomness unless a sandbox forbids it, and then nothing here could be trusted.
    getrandom::u64().expect("the system gives random numbers")
}
