//! A third party does the work, and calls back over HTTP. If it does not, the step times out.

use std::time::Duration;

use greenroom::{
    Builder,
    workflow::{Activity, Context, Workflow, WorkflowError},
};
use serde::{Deserialize, Serialize};

const CONTRACT: Workflow<Contract, String> = Workflow::new("contract");

/// Its result is the signature.
const SIGN: Activity<String, String> = Activity::new("sign");

#[derive(Serialize, Deserialize)]
struct Contract {
    signer: String,
    within_seconds: u64,
}

/// What the third party is sent.
pub struct Request {
    pub signer: String,
    /// A path of any node's HTTP API. Whoever has it can end this activity, and no other.
    pub callback: String,
}

pub fn describe(node: Builder, third_party: impl Fn(Request) + Send + Sync + 'static) -> Builder {
    node.workflow(CONTRACT.runs(contract)).activity(SIGN, async move |ctx, signer| {
        third_party(Request {
            signer,
            callback: format!("/v1/activities/{}/complete", ctx.token()),
        });
        ctx.complete_later().await
    })
}

async fn contract(ctx: Context, contract: Contract) -> Result<String, WorkflowError> {
    let limit = Duration::from_secs(contract.within_seconds);
    match ctx.activity(SIGN.start_to_close(limit).schedule_to_close(limit), &contract.signer).await
    {
        Ok(signature) => Ok(format!("signed: {signature}")),
        Err(error) if error.is_timeout() => Ok("lapsed".into()),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use axum::{body::Body, http};
    use greenroom::sim::{Cluster, Probe};
    use hyper::service::Service;
    use hyper_util::service::TowerToHyperService;

    use super::*;

    fn call_back(cluster: &mut Cluster, request: Request) -> u16 {
        let call = http::Request::post(request.callback).body(Body::from(r#""the seal""#)).unwrap();
        cluster.on(2, async |node| {
            let api = TowerToHyperService::new(greenroom::http::router(node));
            api.call(call).await.unwrap().status().as_u16()
        })
    }

    #[test]
    fn a_callback_in_time_signs_the_contract_and_a_late_one_is_refused() {
        let requests = Probe::new();
        let seen = requests.clone();
        let mut cluster = crate::cluster(move |node| {
            let seen = seen.clone();
            describe(node, move |request| seen.record(request))
        });
        for (id, delay, status, result) in
            [("1", 1, 202, "signed: the seal"), ("2", 3, 404, "lapsed")]
        {
            let contract = Contract { signer: "the tenant".into(), within_seconds: 2 };
            let run = cluster
                .spawn(0, async move |node| node.workflow(CONTRACT, id).run(&contract).await);
            let request = cluster.expect(&requests);
            cluster.run_for(Duration::from_secs(delay));
            assert_eq!(call_back(&mut cluster, request), status);
            assert_eq!(cluster.join(run).unwrap(), result);
        }
    }
}
