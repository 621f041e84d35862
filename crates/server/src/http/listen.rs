//! Accepts connections until it is told to stop, and drains them.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::Router;
use forebay_scheduler::Queue;
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::body::Bodies;
use super::guard::Guard;
use super::handoff::{Line, Offers};
use super::metrics::Metrics;
use super::{App, Settings, limits, routes};
use crate::service::{Model, Service};

/// How often `stop` is asked.
const POLL: Duration = Duration::from_millis(50);
/// How long a connection that is ending has to deliver its last bytes.
const LINGER: Duration = Duration::from_secs(2);

/// Serves on the calling thread until `stop` is true and the requests under way have ended or been cut.
pub fn serve(
    listener: std::net::TcpListener,
    model: Model,
    queue: Arc<dyn Queue>,
    settings: Settings,
    stop: impl Fn() -> bool,
) -> io::Result<()> {
    let loopback = listener.local_addr()?.ip().to_canonical().is_loopback();
    let app = Arc::new(App {
        guard: Guard { key: settings.api_key.clone(), loopback },
        bodies: Bodies::new(model.context),
        gathered: Arc::new(Semaphore::new(limits::GATHERED)),
        metrics: Metrics::new(),
        offers: Offers::new(),
        service: Service::new(model, queue),
        settings,
        under_way: 0.into(),
        stopping: false.into(),
        closing: watch::Sender::new(false),
    });
    // The cores belong to the engine, so this thread does all but the preparation of prompts.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    listener.set_nonblocking(true)?;
    socket2::SockRef::from(&listener).listen(2 * limits::CONNECTIONS as i32)?;
    runtime.block_on(async {
        accept(TcpListener::from_std(listener)?, app, stop).await;
        Ok(())
    })
}

async fn accept(listener: TcpListener, app: Arc<App>, stop: impl Fn() -> bool) {
    let router = routes::router(app.clone(), crate::api::routes());
    let mut connections = JoinSet::new();
    let mut deadline = None;
    let mut warned = false;
    loop {
        tokio::select! {
            accepted = listener.accept(), if connections.len() < limits::CONNECTIONS => match accepted {
                Ok((socket, _)) => drop(connections.spawn(converse(socket, router.clone(), app.clone()))),
                Err(cause) => {
                    if !std::mem::replace(&mut warned, true) {
                        log::warn!("cannot accept a connection, and will keep trying: {cause}");
                    }
                    sleep(POLL).await;
                }
            },
            Some(_) = connections.join_next() => {}
            () = sleep(POLL) => {}
        }
        if deadline.is_none() && stop() {
            app.stopping.store(true, Relaxed);
            deadline = Some(Instant::now() + app.settings.drain);
        }
        let is_done = || app.under_way.load(Relaxed) == 0 && !app.offers.has_newer(LINGER);
        if deadline.is_some_and(|at| is_done() || at <= Instant::now()) {
            break;
        }
    }
    drop(listener);
    app.closing.send_replace(true);
    let _ = timeout(LINGER, async { while connections.join_next().await.is_some() {} }).await;
}

/// A connection's errors are its client's doing, such as leaving, and end only that connection.
async fn converse(mut socket: TcpStream, router: Router, app: Arc<App>) {
    let _ = socket.set_nodelay(true);
    // Otherwise a client that has vanished, or that reads nothing, would keep its place for good.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(Duration::from_secs(120)));
    {
        let (line, router) = (Line::default(), TowerToHyperService::new(router));
        let service = service_fn(|mut request: hyper::Request<_>| {
            request.extensions_mut().insert(line.clone());
            router.call(request)
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(app.settings.receive)
            .max_buf_size(limits::HEAD)
            .serve_connection(TokioIo::new(&mut socket), service);
        let mut connection = pin!(connection);
        tokio::select! {
            ended = &mut connection => if ended.is_err_and(|cause| !cause.is_parse()) {
                return;
            },
            () = line.0.notified() => return,
            () = app.closing() => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
                return;
            }
        }
    }
    // Closing on unread bytes resets the connection, and a client that is still sending would lose the
    // answer that says why it was refused.
    let _ = timeout(LINGER, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await;
}
