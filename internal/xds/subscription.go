package xds

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

// Consumer is told what becomes of a subscription, one call at a time.
type Consumer interface {
	// Apply takes those resources of an update that were asked for. An error rejects the
	// update and is sent to the server, so it must quote no secret.
	Apply(version string, resources []Resource) error
	// Rejected follows every rejection, whether by Apply or before it.
	Rejected(version string, err error)
	// Expired says that a resource's time to live has ended.
	Expired(name string)
	// Stalled says why no update is coming for now. What was applied stays good.
	Stalled(err error)
}

// Watch says what to subscribe to, and for whom.
type Watch struct {
	Type     Type
	Names    []string
	Consumer Consumer
	// Stats gets update_attempt, update_success, update_rejected and update_failure.
	Stats stats.Scope
}

// Subscription is a standing request for some resources of one type.
type Subscription struct {
	watch Watch
	log   *slog.Logger
	run   func(ctx context.Context)

	attempts, successes, rejections, failures *stats.Counter

	// mu orders the calls to the consumer.
	mu sync.Mutex
	// version is the last one accepted.
	version string
	// received is true once any of the names has come.
	received bool
	leases   map[string]*lease
	// expiry is nil unless the subscription is running.
	expiry *time.Timer
	// lastComplaint keeps a failure that repeats out of the log.
	lastComplaint string
}

// Subscribe prepares a subscription. A file is read and applied at once, and what is
// wrong with it is reported at s, the ConfigSource's position. All else waits for Run.
func (src *Source) Subscribe(s compile.Scope, watch Watch) (sub *Subscription, ok bool) {
	sub = &Subscription{
		watch:      watch,
		log:        src.log.With("type", string(watch.Type.Prototype.ProtoReflect().Descriptor().Name()), "names", watch.Names, "source", src.String()),
		attempts:   watch.Stats.Counter("update_attempt"),
		successes:  watch.Stats.Counter("update_success"),
		rejections: watch.Stats.Counter("update_rejected"),
		failures:   watch.Stats.Counter("update_failure"),
		leases:     make(map[string]*lease),
	}
	sub.run = src.transport.prepare(s, sub)
	return sub, sub.run != nil
}

// Run feeds the consumer until ctx ends, and not after it returns.
func (sub *Subscription) Run(ctx context.Context) {
	sub.startExpiry()
	defer sub.stopExpiry()
	sub.run(ctx)
}

func (sub *Subscription) acceptedVersion() string {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	return sub.version
}

// openingVersion returns the version that a new stream need not send again. After an expiry there is none.
func (sub *Subscription) openingVersion() string {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	if sub.anyExpired() {
		return ""
	}
	return sub.version
}

// errNotSent is the obstacle of a consumer whose server answers with other resources, or none.
var errNotSent = errors.New("the server's answer does not include it; check the name, and that this node may have it")

// deliver hands the resources of a decoded response to the consumer, and returns the reason to reject it.
func (sub *Subscription) deliver(version string, resources []Resource) error {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	resources = slices.DeleteFunc(resources, func(r Resource) bool { return !slices.Contains(sub.watch.Names, r.Name) })
	changed, err := sub.changes(version, resources)
	if err == nil && len(changed) > 0 {
		err = sub.watch.Consumer.Apply(version, changed)
	}
	if err != nil {
		return err
	}
	sub.successes.Inc()
	if len(resources) > 0 {
		sub.lastComplaint, sub.received = "", true
	} else {
		sub.watch.Consumer.Stalled(errNotSent)
		if sub.received {
			// Whoever deleted it on the server may believe that it is revoked.
			sub.complain("the server's answer leaves out a resource, which does not remove it; what was last accepted stays in use", errNotSent)
		}
	}
	sub.version = version
	sub.renewLeases(resources)
	return nil
}

// changes returns the resources that the consumer must see, which heartbeats usually are not.
func (sub *Subscription) changes(version string, resources []Resource) ([]Resource, error) {
	var changed []Resource
	seen := make(map[string]bool, len(resources))
	for _, resource := range resources {
		if seen[resource.Name] {
			return nil, fmt.Errorf("resource %q is given twice; send it once", resource.Name)
		}
		seen[resource.Name] = true
		lease := sub.leases[resource.Name]
		switch {
		case resource.Message != nil:
			changed = append(changed, resource)
		case version != sub.version:
			return nil, fmt.Errorf("resource %q has no body; a heartbeat must keep version %q", resource.Name, sub.version)
		case lease != nil && lease.expired && lease.message != nil:
			// The server vouches for it again, and will not think to send it.
			changed = append(changed, Resource{Name: resource.Name, Message: lease.message})
		}
	}
	return changed, nil
}

// deliverResponse decodes and delivers a state-of-the-world response, and reports a rejection.
func (sub *Subscription) deliverResponse(resp *discoveryv3.DiscoveryResponse) error {
	resources, err := sub.watch.Type.decode(resp)
	if err == nil {
		err = sub.deliver(resp.GetVersionInfo(), resources)
	}
	if err != nil {
		sub.reject(resp.GetVersionInfo(), err)
	}
	return err
}

func (sub *Subscription) reject(version string, err error) {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	sub.rejections.Inc()
	sub.complain("update rejected; what was last accepted stays in use", err, slog.String("version", version))
	sub.watch.Consumer.Rejected(version, err)
}

func (sub *Subscription) fail(err error) {
	sub.mu.Lock()
	defer sub.mu.Unlock()
	sub.failures.Inc()
	sub.complain("cannot get updates; what was last accepted stays in use", err)
	sub.watch.Consumer.Stalled(err)
}

func (sub *Subscription) complain(text string, err error, attrs ...slog.Attr) {
	level := slog.LevelWarn
	complaint := fmt.Sprint(text, err, attrs)
	if complaint == sub.lastComplaint {
		level = slog.LevelDebug
	}
	sub.lastComplaint = complaint
	sub.log.LogAttrs(context.Background(), level, text, append(attrs, slog.String("error", err.Error()))...)
}
