//! Tells from a request's head whose places it takes.

use axum::{
    extract::RawPathParams,
    http::{Method, request::Parts},
};
use smol_str::SmolStr;
use xxhash_rust::xxh3::xxh3_64;

use super::request::waits;
use crate::{
    ids::{NodeName, ShardId},
    node::Node,
    workflow::{Token, key_of},
};

/// Requests that are slow or stuck together. Each group has places of its own.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Group {
    /// An operator's view of the node, which is needed most under overload.
    Status,
    /// An operator's other orders.
    Orders,
    /// All other reads that name no key.
    Listings,
    /// Those that wait for a workflow's end, perhaps for minutes, and cost next to nothing.
    Waits,
    /// Calls whose shard has no leader that this node can reach.
    Unserved,
    Pool(SmolStr),
    /// Calls to one service that go to one node.
    Served(Service, NodeName),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Service {
    Cache,
    /// Sharded actors or entities of one type.
    Type(SmolStr),
    /// Requests that may start a workflow of one type.
    Starts(SmolStr),
    /// All others to the workflows of one type.
    Workflows(SmolStr),
    /// Results and heartbeats, which are work that has begun.
    Activities,
}

pub(super) struct Party {
    pub(super) group: Group,
    /// What it is for within its group: the hash of a key, or an unserved shard.
    pub(super) target: Option<u64>,
}

impl Party {
    /// axum has taken off any prefix under which the routes are nested, but not its parameters. So
    /// ours are looked for from the end.
    pub(super) fn of(request: &Parts, parameters: Option<&RawPathParams>, node: &Node) -> Self {
        let parameter = |name: &str| {
            parameters?.iter().filter(|(key, _)| *key == name).last().map(|(_, value)| value)
        };
        let path = request.uri.path();
        let keyed =
            |service, key: &str| Self::on_shard(service, node.shard_of(key), key, request, node);
        let called = || match path.strip_prefix("/v1/")?.split_once('/')?.0 {
            "cache" => Some(keyed(Service::Cache, parameter("key")?)),
            "entities" => Some(keyed(Service::Type(parameter("type")?.into()), parameter("id")?)),
            "workflows" => {
                let kind = parameter("type")?;
                // What follows "/v1/workflows/{type}/{id}/".
                let service = match path.split('/').nth(5) {
                    None | Some("signal-with-start") if request.method == Method::POST => {
                        Service::Starts
                    }
                    _ => Service::Workflows,
                };
                Some(keyed(service(kind.into()), &key_of(kind, parameter("id")?).ok()?))
            }
            "activities" => {
                let token = parameter("token")?;
                let shard = token.parse::<Token>().ok()?.shard();
                Some(Self::on_shard(Service::Activities, Some(shard), token, request, node))
            }
            "pools" => Some(Self { group: Group::Pool(parameter("pool")?.into()), target: None }),
            _ => None,
        };
        let group = match request.method.is_safe() {
            true if is_for_status(request) => Group::Status,
            true => Group::Listings,
            false => Group::Orders,
        };
        called().unwrap_or(Self { group, target: None })
    }

    fn on_shard(
        service: Service,
        shard: Option<ShardId>,
        key: &str,
        request: &Parts,
        node: &Node,
    ) -> Self {
        let Some(leader) = shard.and_then(|shard| node.reachable_leader(shard)) else {
            let shard = shard.unwrap_or(ShardId::CONTROL);
            return Self { group: Group::Unserved, target: Some(shard.0.into()) };
        };
        let group = match request.method == Method::GET && waits(&request.uri) {
            true => Group::Waits,
            false => Group::Served(service, leader),
        };
        Self { group, target: Some(xxh3_64(key.as_bytes())) }
    }
}

fn is_for_status(request: &Parts) -> bool {
    request.method == Method::GET
        && match request.uri.path() {
            "/metrics" | "/v1/cluster" | "/v1/health" | "/v1/pools" => true,
            "/v1/scaling" | "/v1/scaling/decisions" => true,
            path => path.starts_with("/v1/dashboard/"),
        }
}
