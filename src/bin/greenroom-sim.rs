//! Plays scenarios against Greenroom itself, on virtual time.

greenroom::replayable!();

fn main() -> std::process::ExitCode {
    greenroom::sim::Simulation::default().main()
}
