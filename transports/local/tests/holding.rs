//! A release that nobody answers can be sent only while its memory is still held.

use std::sync::Arc;
use std::time::Duration;

use kvferry_link::{Connection, Network, Peers, Scope, Server, Service, Terms};
use kvferry_local::Local;
use kvferry_shard::{Latch, ShardConfig};
use kvferry_wire::{Done, FirstRegion, Message, Result, Role};

/// Holds memory until it is told to give up, and keeps the connection open after that.
#[derive(Default)]
struct Holder {
    give_up: Latch,
    has_given_up: Latch,
}

impl Service for Holder {
    const ROLE: Role = Role::Node;

    async fn serve(&self, _: Message, connection: &mut Connection) -> Result<()> {
        let grant = Done { count: 0 };
        if let Some(outcome) = self.give_up.interrupt(connection.hold_until_released(&grant)).await {
            return outcome;
        }
        self.has_given_up.set();
        std::future::pending().await
    }
}

#[test]
fn a_release_fails_once_the_holder_has_given_up() {
    let network = Network {
        neighbourhood: Some(Arc::new(Local::from_env().unwrap())),
        ..kvferry_tcp::network(&ShardConfig::from_env(1).unwrap()).unwrap()
    };
    let (holder, scope) = (Arc::new(Holder::default()), Scope::new("test", network.shards.clone()));
    let server = Server::start(&network, "127.0.0.1:0".parse().unwrap(), holder.clone()).unwrap();
    let peer = Peers::new(network, Role::Node, &scope).get(&server.address().into());
    let talk = async |connection: &mut Connection| {
        connection.ask::<Done>(&FirstRegion {}, &[]).await?;
        connection.release_after(async |_| Ok(())).await?;
        connection.ask::<Done>(&FirstRegion {}, &[]).await?;
        let slow_copy = async |_: &Connection| {
            holder.give_up.set();
            holder.has_given_up.wait().await;
            Ok(())
        };
        Ok(connection.release_after(slow_copy).await)
    };
    let call = scope.call(Duration::from_secs(20)).unwrap();
    let late = kvferry_shard::block_on(peer.exchange(&call, Terms::default(), talk)).unwrap().unwrap();
    assert!(late.unwrap_err().to_string().contains("Broken pipe"));
}
