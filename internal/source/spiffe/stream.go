package spiffe

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/jwtbundle"
	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/workloadapi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/source"
)

var errSilent = errors.New("has sent nothing")

// stream makes values of the messages of one streaming call. One of its functions is set.
type stream struct {
	identities func(*workloadapi.X509Context) (*source.Value, error)
	roots      func(*x509bundle.Set) (*source.Value, error)
	keys       func(*jwtbundle.Set) (*source.Value, error)
}

// follow returns what keeps the stream open.
func (e endpoint) follow(s stream) func(context.Context, source.Sink) {
	return func(ctx context.Context, sink source.Sink) {
		client, err := e.connect(ctx)
		if err != nil {
			sink.Fail(err)
			return
		}
		defer client.Close()
		// The library retries most failures itself, but gives up on some.
		for {
			(&watcher{stream: s, endpoint: e, sink: sink}).watch(ctx, client)
			if backoff.Sleep(ctx, longestRetry) != nil {
				return
			}
		}
	}
}

// watcher takes the library's calls.
type watcher struct {
	stream
	endpoint endpoint
	sink     source.Sink
	ctx      context.Context
	// silence ends the watch if the agent takes the call and never answers.
	silence *time.Timer
}

func (w *watcher) watch(ctx context.Context, client *workloadapi.Client) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	w.ctx, w.silence = ctx, time.AfterFunc(callTimeout, func() { cancel(errSilent) })
	defer w.silence.Stop()
	// What these return has been passed to fail.
	switch {
	case w.identities != nil:
		_ = client.WatchX509Context(ctx, w)
	case w.roots != nil:
		_ = client.WatchX509Bundles(ctx, w)
	default:
		_ = client.WatchJWTBundles(ctx, w)
	}
	if errors.Is(context.Cause(ctx), errSilent) {
		w.sink.Fail(fmt.Errorf("the Workload API at %s %w; check the agent's log", w.endpoint, errSilent))
	}
}

func (w *watcher) report(value *source.Value, err error) {
	w.silence.Stop()
	w.sink.Report(value, err)
}

func (w *watcher) fail(err error) {
	if w.ctx.Err() != nil {
		return
	}
	w.silence.Reset(longestRetry + callTimeout)
	if status.Code(err) == codes.PermissionDenied {
		// This is how an agent takes a workload's last identity away.
		w.sink.Withdraw(w.endpoint.explain(err))
	} else {
		w.sink.Fail(w.endpoint.explain(err))
	}
}

func (w *watcher) OnX509ContextUpdate(c *workloadapi.X509Context) { w.report(w.identities(c)) }
func (w *watcher) OnX509BundlesUpdate(set *x509bundle.Set)        { w.report(w.roots(set)) }
func (w *watcher) OnJWTBundlesUpdate(set *jwtbundle.Set)          { w.report(w.keys(set)) }
func (w *watcher) OnX509ContextWatchError(err error)              { w.fail(err) }
func (w *watcher) OnX509BundlesWatchError(err error)              { w.fail(err) }
func (w *watcher) OnJWTBundlesWatchError(err error)               { w.fail(err) }
