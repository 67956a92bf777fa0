use greenroom::{
    actix::prelude::*,
    actor::{Actors, Spec},
};

struct Divider;

#[derive(Message)]
#[rtype(u32)]
struct Divide(u32, u32);

impl Actor for Divider {
    type Context = Context<Self>;
}

impl Handler<Divide> for Divider {
    type Result = u32;

    fn handle(&mut self, Divide(a, b): Divide, _: &mut Context<Self>) -> u32 {
        a / b
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let actors = Actors::start(Default::default())?;
    let divider: Addr<Divider> = actors.adopt(Spec::new("divider", || Divider)).await?;

    assert!(divider.send(Divide(1, 0)).await.is_err()); // It panics, and is restarted.
    assert_eq!(divider.send(Divide(6, 3)).await?, 2);

    let address = actors.lookup::<Divider>("divider").ok_or("it has ended")?;
    assert_eq!(address.ask(Divide(8, 2)).await?, 4);
    actors.shutdown().await;
    Ok(())
}
