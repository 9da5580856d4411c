//! What all ranks of a job with servers agree on, and how each takes up its role.

use super::{
    BlockPlan, Fill, Optimizer, Parameter, Placement, Synchrony, Trainer, checkpoint,
    protocol::{Channel, Cluster},
    server::Server,
    store::Store,
};
use crate::{
    Error, HeterParallelContext, Result,
    train::agreement::{agree, share},
};
use std::path::PathBuf;

/// A job whose last ranks are parameter servers. Every rank makes the same one.
///
/// ```no_run
/// use tierce::{Gradient, HeterParallelContext, Optimizer, Parameter, ServerSetup};
///
/// let ctx = HeterParallelContext::from_env()?;
/// let setup = ServerSetup::new(2, [Parameter::dense("w", &[10_000])], Optimizer::Sgd);
/// let Some(trainer) = setup.train_or_serve(&ctx)? else { return Ok(()) };
///
/// let mut w = vec![0.0; 10_000];
/// for _ in 0..100 {
///     trainer.pull("w", &mut w)?;
///     let gradient: Vec<f32> = w.iter().map(|w| w - 1.0).collect();
///     trainer.push(0.1, &[Gradient::dense("w", &gradient)])?;
/// }
/// trainer.close()?;
/// # Ok::<(), tierce::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerSetup {
    /// How many of the last ranks are servers.
    pub servers: usize,
    /// What they hold: up to 2⁴⁰ elements in all, and 2²⁸ in a row.
    pub parameters: Vec<Parameter>,
    /// What they run.
    pub optimizer: Optimizer,
    /// Sync by default.
    pub synchrony: Synchrony,
    /// In turn by default.
    pub placement: Placement,
    /// A file from [`Trainer::save`] to start from, on the first server's machine.
    pub resume: Option<PathBuf>,
}

impl ServerSetup {
    /// With the defaults for the other fields.
    pub fn new(
        servers: usize,
        parameters: impl IntoIterator<Item = Parameter>,
        optimizer: Optimizer,
    ) -> Self {
        let parameters = parameters.into_iter().collect();
        let synchrony = Synchrony::default();
        let placement = Placement::default();
        Self { servers, parameters, optimizer, synchrony, placement, resume: None }
    }

    /// Which server would hold what.
    ///
    /// # Errors
    /// If there is no server, a name comes twice, or a parameter is empty or too large.
    pub fn plan(&self) -> Result<BlockPlan> {
        BlockPlan::new(&self.parameters, self.servers, self.placement)
    }

    /// Every rank of `ctx` calls this. A trainer gets its handle. A server serves until every
    /// trainer has closed, and then gets `None`.
    ///
    /// # Errors
    /// If the ranks' setups differ or are invalid, if the checkpoint does not fit, and on a server
    /// if a rank is lost.
    pub fn train_or_serve(self, ctx: &HeterParallelContext) -> Result<Option<Trainer>> {
        let launched = ctx.server_count();
        // A context of their own keeps these messages apart from the program's.
        let ctx = ctx.group(&(0..ctx.world_size()).collect::<Vec<_>>())?;
        agree(&ctx, "setups", &self.describe())?;
        self.check(ctx.world_size(), launched)?;
        let cluster = Cluster::new(ctx, self.plan()?, self.synchrony);
        let mut store = Store::new(&cluster, self.optimizer);
        let step = match &self.resume {
            Some(path) => checkpoint::load(&cluster, &mut store, path)?,
            None => self.fill(&cluster, &mut store).map(|()| 0)?,
        };
        cluster.ctx.barrier()?;
        drop(self);
        match cluster.own_server() {
            Some(server) => Server::new(&cluster, server, store).run().map(|()| None),
            None => Trainer::new(cluster, step).map(Some),
        }
    }

    fn describe(&self) -> Vec<String> {
        let Self { servers, optimizer, synchrony, placement, .. } = self;
        let job = [
            format!("{servers} servers"),
            format!("{optimizer:?}"),
            format!("{synchrony:?}"),
            format!("{placement:?}"),
            if self.resume.is_some() { "a checkpoint" } else { "no checkpoint" }.into(),
        ];
        let parameter = |Parameter { name, shape, is_table, fill }: &Parameter| {
            let kind = if *is_table { "table" } else { "dense" };
            format!("{kind} {name:?} of {shape:?} filled with {fill:?}")
        };
        job.into_iter().chain(self.parameters.iter().map(parameter)).collect()
    }

    fn check(&self, ranks: usize, launched: Option<usize>) -> Result<()> {
        let Self { servers, optimizer, .. } = self;
        let bad_fill = self.parameters.iter().find(|parameter| !parameter.fill.is_valid());
        let problem = if *servers >= ranks {
            format!(
                "{servers} servers in a job of {ranks} ranks: expected at least one trainer too"
            )
        } else if let Some(launched) = launched.filter(|launched| launched != servers) {
            format!("{servers} servers, but the launcher has started {launched}")
        } else if !optimizer.is_valid() {
            format!("{optimizer:?}: expected decays from 0 to below 1, and an epsilon above 0")
        } else if let Some(Parameter { name, fill, .. }) = bad_fill {
            format!("{fill:?} for {name:?}: expected a finite range")
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("the setup has {problem}")))
    }

    fn fill(&self, cluster: &Cluster, store: &mut Store) -> Result<()> {
        let Cluster { ctx, plan, .. } = cluster;
        share(ctx, 0, || {
            let fits = |(parameter, len): (&Parameter, usize)| match &parameter.fill {
                Fill::Values(values) if values.len() != len => Err(format!(
                    "rank 0 gives {} values for {:?}: expected {len}",
                    values.len(),
                    parameter.name
                )),
                _ => Ok(()),
            };
            self.parameters.iter().zip(plan.cuts.iter().map(|cut| cut.len)).try_for_each(fits)
        })?;
        for (number, block) in plan.blocks.iter().enumerate() {
            let Parameter { name, fill, .. } = &self.parameters[block.parameter];
            let holder = cluster.rank_of(block.server);
            let tag = Channel::Blocks.tag();
            match fill {
                Fill::Values(values) if ctx.rank() == 0 => {
                    ctx.send_tagged(&values[block.elements.clone()], holder, tag)?;
                }
                _ if ctx.rank() != holder => {}
                Fill::Values(_) => drop(ctx.recv_tagged(store.layer_mut(number, 0), 0, tag)?),
                _ => fill.draw(name, block.elements.start, store.layer_mut(number, 0)),
            }
        }
        Ok(())
    }
}
