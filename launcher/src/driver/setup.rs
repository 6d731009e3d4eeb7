//! Derives the first messages to the nodes from the plan and the launcher's environment.

use std::{
    env,
    io::{self, IsTerminal},
    path::{self, PathBuf},
    rc::Rc,
};

use wireup_sys::logging::FILTER_VARIABLE;
use wireup_types::{JobId, NodeId};

use crate::{
    app::AppContext,
    channel::{AppSpec, MachineLoad, NamespaceSpec, NodeTarget, SharedConfig},
    controller::NamespaceBuilder,
    environment::{self, Variables},
    error::{ErrorContext, SystemError},
    placement::Placement,
    plan::LaunchPlan,
    remote::LaunchAgentKind,
};

pub fn build_shared_config(plan: &LaunchPlan) -> SharedConfig {
    SharedConfig {
        hostnames: plan.placement.nodes.iter().map(|node| node.name.clone()).collect(),
        links: plan.links.clone(),
        algorithm: plan.algorithm,
        keep_going: plan.keep_going,
        skip_default_handlers: plan.skip_default_handlers,
        node_timeout: plan.node_timeout,
        loss_timeout: plan.loss_timeout,
        launch_timeout: plan.launch_timeout,
        binding: plan.binding.clone(),
        probe: None,
        launch_agent: plan.launch_agent.clone(),
        fanout: if plan.launch_agent.is_scheduler() { usize::MAX } else { plan.fanout },
        log_filter: plan.log_filter.clone(),
    }
}

pub fn build_targets(placement: &Placement) -> Vec<NodeTarget> {
    let mut local_load = MachineLoad::default();
    let mut targets = Vec::new();
    for (id, node) in (0..).map(NodeId).zip(&placement.nodes) {
        let mut target = NodeTarget {
            node: id,
            login: node.login.clone(),
            machine_load: MachineLoad { rank_count: node.rank_count, node_count: 1 },
            preceding_rank_count: 0,
        };
        if node.is_local() {
            target.preceding_rank_count = local_load.rank_count;
            local_load.rank_count += node.rank_count;
            local_load.node_count += 1;
        }
        targets.push(target);
    }
    let local_targets = targets.iter_mut().filter(|target| target.login.is_none());
    local_targets.for_each(|target| target.machine_load = local_load);
    targets
}

/// Describes the job's first namespace, and returns the builder for those that it spawns.
pub fn build_first_namespace(
    plan: &LaunchPlan,
) -> Result<(NamespaceSpec, NamespaceBuilder), SystemError> {
    let (mut name_seed, mut job_key) = ([0; 8], [0; 16]);
    for bytes in [&mut name_seed[..], &mut job_key] {
        rustix::rand::getrandom(bytes, rustix::rand::GetRandomFlags::empty())
            .context("generate a namespace name")?;
    }
    let defaults =
        environment::build_job_defaults(u128::from_ne_bytes(job_key), plan.placement.is_local());
    let mut builder = NamespaceBuilder {
        name_seed: u64::from_ne_bytes(name_seed),
        name_count: 0,
        defaults: Rc::new(defaults),
        environment: Rc::new(collect_environment(plan)),
        stdout_is_terminal: io::stdout().is_terminal() && plan.output.stdout_file.is_none(),
    };
    let apps = plan.apps.iter().map(resolve_app).collect::<Result<_, _>>()?;
    let mapping = (plan.placement.proc_map.clone(), plan.placement.app_starts.clone());
    Ok((builder.build(plan, JobId(0), apps, mapping, |_| 0), builder))
}

fn collect_environment(plan: &LaunchPlan) -> Variables {
    // Local nodes inherit the environment, and srun forwards it with each node's own values.
    let mut variables = match (plan.placement.is_local(), &plan.launch_agent.kind) {
        (true, _) => Variables::new(),
        (false, LaunchAgentKind::Srun) => environment::get_srun_options(),
        (false, _) if plan.omits_environment => Variables::new(),
        (false, _) => environment::get_forwarded_variables(),
    };
    variables.extend(plan.log_filter.iter().map(|filter| (FILTER_VARIABLE.into(), filter.into())));
    variables
}

fn resolve_app(app: &AppContext) -> Result<AppSpec, SystemError> {
    let AppContext { argv, exports, directory, search_path, process_set } = app.clone();
    let directory = (directory.map_or_else(get_working_directory, path::absolute))
        .context("determine the working directory")
        .map_err(|error| error.with_hint("pass --wdir"))?;
    Ok(AppSpec {
        argv,
        exports,
        directory: directory.into(),
        search_path,
        process_set,
        is_unbound: false,
    })
}

/// Prefers `$PWD`, because a symbolic link in it may resolve differently on other machines.
fn get_working_directory() -> io::Result<PathBuf> {
    let physical_path = env::current_dir()?;
    let logical_path = env::var_os("PWD").map(PathBuf::from).filter(|path| {
        path.is_absolute() && path.canonicalize().is_ok_and(|resolved| resolved == physical_path)
    });
    Ok(logical_path.unwrap_or(physical_path))
}
