package cluster

import (
	"cmp"
	"context"
	"errors"
	"net"
	"sync/atomic"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	datav3 "github.com/envoyproxy/go-control-plane/envoy/data/core/v3"

	"github.com/sendling/sendling/internal/cluster/balancer"
	"github.com/sendling/sendling/internal/cluster/health"
	"github.com/sendling/sendling/internal/cluster/orca"
	"github.com/sendling/sendling/internal/cluster/outlier"
	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/transport"
)

// outcomes count how an endpoint's requests went.
type outcomes struct{ succeeded, failed, timedOut atomic.Uint64 }

// watchHealth puts e under the cluster's outlier detection and active checks, if it has them.
func (e *endpoint) watchHealth() {
	c := e.cluster
	if c.outliers != nil {
		e.record = c.outliers.Watch(e.location.Load().text, c.members.healthChanged)
	}
	if c.checker == nil {
		return
	}
	socket := cmp.Or(c.checkSocket, e.socket)
	e.monitor = c.checker.Watch(health.Target{
		Scheme:    socket.scheme(),
		Override:  e.check,
		Addresses: func() []net.Addr { return e.location.Load().addresses },
		Dial: func(ctx context.Context, addresses []net.Addr, names transport.Target) (net.Conn, error) {
			names.Hostname = e.hostname
			conn, _, err := e.connect(ctx, course{socket: socket, proxy: e.proxy, addresses: addresses, names: names, handover: e.handover(pool.Key{})})
			return conn, err
		},
		Changed: c.members.healthChanged,
		Passed:  e.record.CheckPassed,
		Describe: func(event *datav3.HealthCheckEvent) {
			listed := e.placement.Load()
			event.Host, event.Locality = addressOf(e.location.Load().addresses[0]), localityOf(listed.locality)
			if listed.metadata != nil {
				event.Metadata = &corev3.Metadata{FilterMetadata: listed.metadata}
			}
		},
	})
}

// answered records the headers of a response.
func (e *endpoint) answered(req *message.Request, resp *message.Response) {
	if resp.Status < 500 {
		e.outcomes.succeeded.Add(1)
	} else {
		e.outcomes.failed.Add(1)
	}
	if e.record != nil {
		e.record.Observe(outlier.Answered(req, resp))
		e.record.Inspect(resp)
		if resp.Body != nil {
			resp.Body = e.record.WatchBody(resp.Body)
		}
	}
	e.monitor.Inspect(resp)
	if e.weighsResponses() || e.cluster.ledger.wantsReports() {
		orca.Inspect(resp, e.takeReport)
	}
}

func (e *endpoint) weighsResponses() bool { return e.scale != nil && e.stopReports == nil }

// takeReport takes the load that came with a response.
func (e *endpoint) takeReport(report *orca.Report) {
	if e.weighsResponses() {
		e.scale.Take(report)
	}
	if l := e.cluster.ledger; l.wantsReports() {
		l.enter(&e.account, report)
	}
}

// unanswered records a request that got no response, whoever is to blame.
func (e *endpoint) unanswered(err error) {
	if errors.Is(err, message.RouteTimeout) || errors.Is(err, message.PerTryTimeout) {
		e.outcomes.timedOut.Add(1)
		e.outcomes.failed.Add(1)
	} else if failure, ok := errors.AsType[*message.UpstreamError](err); ok && failure.Reason != message.Overflow {
		e.outcomes.failed.Add(1)
	} else if ok {
		e.cluster.ledger.countDrop("")
	}
	e.record.Observe(outlier.Failed(err))
}

// health joins what the assignment, the checks and outlier detection say. Like the
// methods below, it needs the membership's lock.
func (e *endpoint) health() balancer.Health {
	switch checked := e.monitor.State(); {
	case e.status == corev3.HealthStatus_DRAINING, checked.Excluded, checked.Pending && e.cluster.members.excludePending:
		return balancer.Excluded
	case e.listedAsDown(), checked.Failed, e.record.Ejected():
		return balancer.Unhealthy
	case e.status == corev3.HealthStatus_DEGRADED, checked.Degraded, e.record.Degraded():
		return balancer.Degraded
	}
	return balancer.Healthy
}

// statusAt refines health by what the assignment says.
func (e *endpoint) statusAt(health balancer.Health) corev3.HealthStatus {
	switch {
	case health == balancer.Healthy:
		return corev3.HealthStatus_HEALTHY
	case health == balancer.Degraded:
		return corev3.HealthStatus_DEGRADED
	case e.listedAsDown() && !e.monitor.State().Failed && !e.record.Ejected():
		return e.status
	}
	return corev3.HealthStatus_UNHEALTHY
}

// age keeps healthySince. As in Envoy, an ejection does not start it again.
func (e *endpoint) age(health balancer.Health, now time.Time) {
	if health == balancer.Healthy && e.healthySince.IsZero() {
		e.healthySince = now
	} else if health != balancer.Healthy && e.monitor.State().Failed {
		e.healthySince = time.Time{}
	}
}

func (e *endpoint) listedAsDown() bool {
	return e.status == corev3.HealthStatus_UNHEALTHY || e.status == corev3.HealthStatus_TIMEOUT || e.status == corev3.HealthStatus_DRAINING
}

// mayLinger reports whether e's checks are reason to keep it once it is no longer listed.
func (e *endpoint) mayLinger() bool {
	return e.monitor != nil && !e.monitor.State().Failed && !e.listedAsDown()
}

// disconnectIfFailed gives up the connections of an endpoint that has just failed its
// checks or been ejected, since they may be what is wrong.
func (e *endpoint) disconnectIfFailed() {
	checked := e.monitor.State()
	failed := checked.Failed && !checked.Pending || e.record.Ejected()
	if failed && !e.disconnected {
		e.pool.Renew()
		e.pool.Sever()
	}
	e.disconnected = failed
}
