use tokio::time::Instant;

use super::*;
use crate::actor::{
    Backoff, Exit, PartitionError, PartitionStatus, PartitionedSpec, PartitionedSupervisor,
    Restart, SpawnError, SupervisorSpec,
};

const CHILDREN: usize = 40;

/// Child `n` has the key `n` and the sum 1. Every third failure takes a partition down.
async fn spread(
    actors: &Actors,
    spec: PartitionedSpec,
) -> (PartitionedSupervisor, Vec<Address<Probe>>) {
    let supervisor = actors.supervise_partitioned(spec.intensity(2, secs(60))).unwrap();
    let log = Log::default();
    let mut children = Vec::new();
    for n in 0..CHILDREN {
        let child = supervisor.spawn(n.to_string(), Spec::unnamed(log.probe("p"))).await.unwrap();
        child.ask(Add(1)).await.unwrap();
        children.push(child);
    }
    (supervisor, children)
}

async fn crash_times(child: &Address<Probe>, times: usize) {
    for _ in 0..times {
        child.ask(crash()).await.unwrap_err();
    }
    settle().await;
}

async fn restarted(children: &[Address<Probe>]) -> Vec<usize> {
    let mut restarted = Vec::new();
    for (n, child) in children.iter().enumerate() {
        restarted.extend((child.ask(Add(0)).await.unwrap() == 0).then_some(n));
    }
    restarted
}

fn neighbours(supervisor: &PartitionedSupervisor, of: usize) -> Vec<usize> {
    let partition = |n: usize| supervisor.partition_of(n.to_string());
    (0..CHILDREN).filter(|&n| partition(n) == partition(of)).collect()
}

#[tokio::test(start_paused = true)]
async fn a_crash_loop_takes_down_its_own_partition_only() {
    simulate(async |actors| {
        let (supervisor, children) = spread(&actors, PartitionedSpec::new("s")).await;
        crash_times(&children[0], 2).await;
        assert_eq!(restarted(&children).await, [0]);

        // More escalations than the root would allow any child.
        crash_times(&children[0], 43).await;
        let neighbours = neighbours(&supervisor, 0);
        assert!((2..CHILDREN / 2).contains(&neighbours.len()));
        assert_eq!(restarted(&children).await, neighbours);

        let status = supervisor.status();
        let children = neighbours.len();
        let bystanders = 15 * (neighbours.len() as u64 - 1);
        let hit = PartitionStatus { children, restarts: 45, escalations: 15, bystanders };
        assert_eq!(status.partitions[supervisor.partition_of("0")], hit);
        assert_eq!(status.total, PartitionStatus { children: CHILDREN, ..hit });
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_partition_that_is_down_or_slow_to_stop_delays_no_other_and_keeps_its_mail() {
    simulate(async |actors| {
        let spec = PartitionedSpec::new("s").backoff(Backoff::new(secs(4), secs(4)));
        let (supervisor, children) = spread(&actors, spec).await;
        let near = neighbours(&supervisor, 0);
        let far = (0..CHILDREN).find(|n| !near.contains(n)).unwrap();
        hold(&children[near[1]], secs(2)).await;
        crash_times(&children[0], 3).await;

        let began = Instant::now();
        children[near[2]].tell(Add(5)).await.unwrap();
        crash_times(&children[far], 1).await;
        assert_eq!(children[far].ask(Add(1)).await, Ok(1));
        assert!(began.elapsed() < millis(50));
        assert_eq!(children[near[2]].ask(Add(1)).await, Ok(6));
        assert!(began.elapsed() > millis(1900));
        assert_eq!(children[near[1]].ask(Add(2)).await, Ok(2));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_resize_restarts_nobody_and_narrows_the_next_escalation() {
    simulate(async |actors| {
        let spec = PartitionedSpec::new("s").partitions(1, 16);
        let (supervisor, children) = spread(&actors, spec).await;
        actors.resize_partitioned("s", 16).unwrap();
        assert_eq!(restarted(&children).await, [0; 0]);
        let sizes = actors.partitioned().remove(0).partitions;
        assert_eq!((sizes.len(), sizes.iter().map(|it| it.children).sum()), (16, CHILDREN));

        crash_times(&children[0], 3).await;
        let few = neighbours(&supervisor, 0);
        // While the partition is down.
        supervisor.resize(1).unwrap();
        assert!(few.len() < 8);
        assert_eq!(restarted(&children).await, few);
        crash_times(&children[0], 3).await;
        assert_eq!(restarted(&children).await.len(), CHILDREN);
        let status = supervisor.status();
        assert_eq!((status.total.escalations, status.partitions[0].escalations), (2, 1));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_escalation_ends_temporary_children_and_restarts_subtrees() {
    simulate(async |actors| {
        let log = Log::default();
        let spec = PartitionedSpec::new("s").intensity(0, secs(1));
        let parent = actors.supervise(SupervisorSpec::new("parent")).unwrap();
        let supervisor = parent.supervise_partitioned(spec).unwrap();
        let culprit = supervisor.spawn("k", log.spec("culprit")).await.unwrap();
        let once = supervisor.spawn("k", log.spec("once").restart(Restart::Temporary));
        let once = once.await.unwrap();
        let subtree = supervisor.supervise("k", SupervisorSpec::new("subtree")).unwrap();
        let leaf = subtree.spawn(log.spec("leaf")).await.unwrap();
        leaf.ask(Add(7)).await.unwrap();

        crash_times(&culprit, 1).await;
        assert_eq!(once.watch().await, Exit::Normal);
        assert_eq!(leaf.ask(Add(1)).await, Ok(1));
        assert_eq!(supervisor.status().total.children, 2);

        parent.restart();
        settle().await;
        assert_eq!(leaf.ask(Add(1)).await, Ok(1));
        assert_eq!(actors.partitioned().len(), 1);
        parent.stop();
        supervisor.watch().await;
        assert_eq!(actors.partitioned(), []);
        assert_eq!(supervisor.resize(8), Err(PartitionError::Unknown("s".into())));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn misuse_is_refused_with_its_cause() {
    simulate(async |actors| {
        let refusal = |spec| actors.supervise_partitioned(spec).unwrap_err();
        for (min, max) in [(0, 4), (5, 4), (1, 1025)] {
            let error = refusal(PartitionedSpec::new("s").partitions(min, max)).to_string();
            assert!(error.contains("1 <= min <= max <= 1024"), "{error}");
        }
        let no_window = refusal(PartitionedSpec::new("s").intensity(1, secs(0)));
        assert!(no_window.to_string().contains("more than zero"));
        let supervisor = actors.supervise_partitioned(PartitionedSpec::new("s")).unwrap();
        assert_eq!(refusal(PartitionedSpec::new("s")), SpawnError::NameTaken("s".into()).into());
        let error = supervisor.resize(0).unwrap_err().to_string();
        assert_eq!(error, "supervisor \"s\" has 4 to 256 partitions, so it cannot have 0");
        assert_eq!(actors.resize_partitioned("t", 4), Err(PartitionError::Unknown("t".into())));
    })
    .await;
}
