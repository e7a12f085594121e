//! How a network cuts its large calls.

use std::future::pending;

use futures_util::FutureExt;
use kvferry_shard::ShardConfig;

const BYTES: u64 = 64 << 20;

#[test]
fn a_call_is_one_stripe_while_other_large_calls_fill_the_cores() {
    let network = kvferry_tcp::network(&ShardConfig::from_env(2).unwrap()).unwrap();
    let start = |bytes| {
        let mut call = Box::pin(network.spread(bytes, [pending::<()>].into_iter()));
        assert!(call.as_mut().now_or_never().is_none());
        call
    };
    let cores = network.shards.cores().max(2);
    let mut calls: Vec<_> = (1..cores).flat_map(|_| [start(BYTES), start(4096)]).collect();
    assert!(network.stripes(BYTES).len() > 1);
    calls.push(start(BYTES));
    assert!(network.stripes(BYTES).eq(std::iter::once(0..BYTES)));
    calls.pop();
    assert!(network.stripes(BYTES).len() > 1);
}
