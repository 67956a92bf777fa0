//! Sending, flow control, and the life of a link.

use super::*;

#[test]
fn a_reply_comes_back_on_the_link_of_its_call() {
    on_one_host(async {
        let (a, b) = pair().await;
        let (at_a, at_b) = (Recorder::on(&a), Recorder::on(&b));
        let link = linked(&a, "b").await;
        assert_eq!((link.peer(), link.is_outgoing()), (b.identity(), true));
        send(&link, 0, "echo").await;
        at_a.received(1).await;
        link.close();
        until("both ends know", || at_a.events().len() == 3 && at_b.events().len() == 3).await;
        let story = |id, text: &'static str| {
            [Event::Opened(id), Event::Message(id, text.into()), Event::Closed(id)]
        };
        assert_eq!(at_a.events(), story(link.id(), "echoed"));
        assert_eq!(at_b.events(), story(at_b.links.lock()[0].id(), "echo"));
        assert_eq!(link.try_send(Service::Calls, 0, "late".into()), Err(SendError::Closed));
    });
}

#[test]
fn small_messages_pass_a_large_one_unless_they_share_its_flow() {
    on_one_host(async {
        let (a, b) = pair().await;
        let at_b = Recorder::on(&b);
        let link = linked(&a, "b").await;
        let large: Bytes = b"0123456".repeat(MESSAGE_BYTES_MAX / 7).into();
        let medium = Bytes::from(vec![1; 100_000]);
        link.try_send(Service::Calls, 1, large.clone()).unwrap();
        link.try_send(Service::Calls, 2, medium.clone()).unwrap();
        link.try_send(Service::Calls, 3, "small".into()).unwrap();
        send(&link, 1, "behind").await;
        assert!(at_b.received(4).await == ["small".into(), medium, large, "behind".into()]);
    });
}
