//! Works out the address at which other nodes reach this one.
//!
//! A running node keeps its address. A node whose machine gets another one stops, so that whatever
//! runs it starts it again.

#[cfg(test)]
mod tests;

use std::{
    future::pending,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::Error;
use crate::{
    actor::Backoff,
    collections::sort_by_key,
    config::{AdvertisedHost, Config, ConfigError},
    env::Env,
};

/// Long enough for a resolver to turn to its second server.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(6);

/// Platforms publish a name some seconds after they have started its process.
const FIND_TIMEOUT: Duration = Duration::from_secs(30);

/// A name that leads away from this machine is out of date, or else leads to its NAT.
const FOREIGN_ACCEPTED_AFTER: Duration = Duration::from_secs(5);

/// How often a running node checks that its address is still its own.
const WATCH_INTERVAL: Duration = Duration::from_secs(2);

/// Where the address comes from.
#[derive(Clone, Copy)]
enum AddressSource<'a> {
    Given(SocketAddr),
    Name(&'a str, u16),
    Interfaces,
}

/// An address, and how well it is founded.
#[derive(Debug, PartialEq, Eq)]
enum Choice {
    /// This machine has it, and a name or a route confirms it.
    Sure(IpAddr),
    /// What a name gives, though no interface has it.
    Foreign(IpAddr),
    /// All that there is, with no route to a seed to confirm it.
    Only(IpAddr),
    /// The first of several, with no seed to tell them apart.
    First(IpAddr),
}

/// Waits a while for names to resolve. Port 0 stands for the port that will be bound.
pub(super) async fn find(env: &dyn Env, config: &Config) -> Result<SocketAddr, Error> {
    let source = AddressSource::of(config)?;
    if let AddressSource::Given(address) = source {
        return Ok(address);
    }
    let began = Instant::now();
    let mut retries = Backoff::PEER.retries(env.random());
    let mut has_warned = false;
    loop {
        match source.choose(env, config).await {
            Ok((Choice::Sure(_) | Choice::Only(_), address)) => return Ok(address),
            Ok((Choice::First(_), address)) => {
                tracing::warn!(%address, "advertising the first of this machine's addresses; if other nodes reach it at another, set node.advertise");
                return Ok(address);
            }
            Ok((Choice::Foreign(_), _)) if began.elapsed() < FOREIGN_ACCEPTED_AFTER => {}
            Ok((Choice::Foreign(_), address)) => {
                tracing::warn!(%address, "node.advertise names none of this machine's addresses, which is right only behind NAT");
                return Ok(address);
            }
            Err(cause) if began.elapsed() >= FIND_TIMEOUT => {
                return Err(Error::Listen(format!(
                    "there is no address to give other nodes: {cause}; set node.advertise to the \
                     one at which they reach this node"
                )));
            }
            Err(cause) if !has_warned => {
                tracing::warn!("waiting for an address to give other nodes: {cause}");
                has_warned = true;
            }
            Err(_) => {}
        }
        retries.wait().await;
    }
}

/// The address that a node would have now, or else the one it would listen on.
pub(crate) async fn guess(env: &dyn Env, config: &Config) -> SocketAddr {
    let Ok(source) = AddressSource::of(config) else { return config.node.listen };
    source.choose(env, config).await.map_or(config.node.listen, |(_, address)| address)
}

/// Resolves when `advertised` is not this machine's, and a new start would find another address.
pub(super) async fn changed(env: &dyn Env, config: &Config, advertised: SocketAddr) -> Error {
    let Ok(source @ (AddressSource::Name(..) | AddressSource::Interfaces)) =
        AddressSource::of(config)
    else {
        return pending().await;
    };
    let old = advertised.ip();
    loop {
        sleep(WATCH_INTERVAL).await;
        // While a link is down, what is left may be the address of some local bridge.
        if !old.is_loopback()
            && env.own_addresses().is_ok_and(|own| !own.contains(&old))
            && let Ok((Choice::Sure(_) | Choice::Foreign(_), new)) =
                source.choose(env, config).await
            && new.ip() != old
            && !new.ip().is_loopback()
        {
            return Error::Listen(format!(
                "this node's address has changed from {old} to {}; start it again to use that",
                new.ip()
            ));
        }
    }
}

impl<'a> AddressSource<'a> {
    fn of(config: &'a Config) -> Result<Self, ConfigError> {
        Ok(match config.node.advertised()? {
            Some((AdvertisedHost::Address(ip), port)) => Self::Given((ip, port).into()),
            Some((AdvertisedHost::Name(name), port)) => Self::Name(name, port),
            None if config.node.listen.ip().is_unspecified() => Self::Interfaces,
            None => Self::Given(config.node.listen),
        })
    }

    async fn choose(self, env: &dyn Env, config: &Config) -> Result<(Choice, SocketAddr), String> {
        // Where interfaces cannot be listed, routes and names still tell.
        let listen = config.node.listen.ip();
        let own = env.own_addresses().unwrap_or_default();
        let (choice, port) = match self {
            Self::Given(address) => (Choice::Sure(address.ip()), address.port()),
            Self::Name(name, port) => {
                let found = resolve(env, &format!("{name}:{port}")).await?;
                let found: Vec<_> = found.iter().map(SocketAddr::ip).collect();
                (by_name(name, listen, &found, &own)?, port)
            }
            Self::Interfaces => {
                let seeds = config.cluster.seeds.iter().map(async |seed| {
                    let found = resolve(env, seed).await.unwrap_or_default();
                    found.into_iter().filter_map(|it| env.source_towards(it)).collect::<Vec<_>>()
                });
                (by_routes(listen, &join_all(seeds).await, &own)?, config.node.listen.port())
            }
        };
        let (Choice::Sure(ip) | Choice::Only(ip) | Choice::Foreign(ip) | Choice::First(ip)) =
            choice;
        Ok((choice, (ip, port).into()))
    }
}

async fn resolve(env: &dyn Env, name: &str) -> Result<Vec<SocketAddr>, String> {
    let found = timeout(RESOLVE_TIMEOUT, env.resolve(name)).await;
    let found = found.unwrap_or_else(|elapsed| Err(elapsed.into()));
    found.map_err(|cause| format!("cannot resolve {name}: {cause}"))
}

/// Chooses among the addresses that `name` was `found` to have.
fn by_name(name: &str, listen: IpAddr, found: &[IpAddr], own: &[IpAddr]) -> Result<Choice, String> {
    // Many systems give their own name a loopback address, which is of no use to others.
    let may_be_loopback = listen.is_loopback() || name.eq_ignore_ascii_case("localhost");
    let usable = usable(listen, found.iter().filter(|ip| may_be_loopback || !ip.is_loopback()));
    let is_heard = |ip: &&IpAddr| match listen.is_unspecified() {
        true => ip.is_loopback() || own.contains(ip),
        false => **ip == listen,
    };
    match (usable.iter().find(is_heard), &usable[..]) {
        (Some(ip), _) => Ok(Choice::Sure(*ip)),
        (None, [ip]) => Ok(Choice::Foreign(*ip)),
        (None, []) => {
            Err(format!("{name} is {found:?}, where others cannot reach a listener on {listen}"))
        }
        (None, _) => Err(format!("{name} has several addresses, none this node's: {usable:?}")),
    }
}

/// `routes` has, for each seed, the addresses from which this machine would reach it.
fn by_routes(listen: IpAddr, routes: &[Vec<IpAddr>], own: &[IpAddr]) -> Result<Choice, String> {
    let sources = usable(listen, routes.iter().flatten());
    // A seed that is not resolved yet may be on another machine.
    let are_all_known = routes.iter().all(|sources| !sources.is_empty());
    let outward = sources.iter().find(|ip| !ip.is_loopback());
    if let Some(ip) = outward.or(sources.first().filter(|_| are_all_known)) {
        return Ok(Choice::Sure(*ip));
    }
    let (loopback, outward): (Vec<IpAddr>, Vec<IpAddr>) =
        usable(listen, own.iter()).into_iter().partition(IpAddr::is_loopback);
    match (&outward[..], &loopback[..]) {
        ([only], _) => Ok(Choice::Only(*only)),
        ([first, ..], _) if routes.is_empty() => Ok(Choice::First(*first)),
        ([], [first, ..]) if routes.is_empty() => Ok(Choice::Only(*first)),
        ([], _) => Err(format!("this machine has none that a listener on {listen} would hear")),
        _ => {
            Err(format!("this machine has several, {outward:?}, and no seed is known to need one"))
        }
    }
}

/// Those that a listener on `listen` can hear and others can dial, those of its family first.
fn usable<'a>(listen: IpAddr, addresses: impl Iterator<Item = &'a IpAddr>) -> Vec<IpAddr> {
    let is_usable = |ip: &IpAddr| match ip {
        _ if ip.is_unspecified() => false,
        // A listener on `[::]` takes IPv4 too.
        IpAddr::V4(ip) => !ip.is_link_local() && (listen.is_ipv4() || listen.is_unspecified()),
        IpAddr::V6(ip) => !ip.is_unicast_link_local() && listen.is_ipv6(),
    };
    let mut usable = Vec::new();
    for ip in addresses.copied().filter(is_usable) {
        if !usable.contains(&ip) {
            usable.push(ip);
        }
    }
    sort_by_key(&mut usable, |ip| ip.is_ipv4() != listen.is_ipv4());
    usable
}
