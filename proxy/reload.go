package proxy

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/config"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/shortfile"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/staging"
	"github.com/sendling/sendling/internal/textfile"
)

// sourcePatience is how long a reload waits for the sources that it changes.
const sourcePatience = 15 * time.Second

// Reload puts a short file in the place of the one that the proxy is serving. Its rules apply
// at once, to open connections too, and requests and tunnels under way go on. A secret whose
// definition is unchanged is not fetched again. After an error, the old file goes on serving.
func (p *Proxy) Reload(ctx context.Context, next *config.Bootstrap) error {
	p.reloading.Lock()
	defer p.reloading.Unlock()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(p.life, cancel)()
	select {
	case <-p.ready:
	case <-ctx.Done():
	}
	if err := errors.Join(p.life.Err(), ctx.Err()); err != nil {
		return fmt.Errorf("the reload was called off: %w", err)
	}
	if err := p.checkSuccessor(next); err != nil {
		return err
	}
	restoreCA := backUpFile(shortfile.CAFile(p.bootstrap.Proto()))
	sources, resource, err := p.prepareSources(ctx, next)
	if err == nil {
		if err = p.apply(ctx, next, sources, p.named); err != nil && p.life.Err() == nil {
			err = errors.Join(err, p.apply(p.life, p.bootstrap, p.named, sources))
		}
	}
	p.services.Discovery.Update(func() {
		if err == nil {
			for _, warning := range next.Warnings() {
				p.services.Notes.Add(resource.Scope(), slog.LevelWarn, warning)
			}
			p.services.Notes.Keep(resource, func(path compile.Path) string { return next.Locate(string(path)) })
			p.bootstrap, p.named = next, sources
			p.namedResource, resource = resource, p.namedResource
		}
		resource.Release()
	})
	if err != nil {
		// The refused file's CA has written its certificate there, and the old CA goes on signing.
		return errors.Join(err, restoreCA())
	}
	return nil
}

// backUpFile returns what puts back a public file's present content, if it has any.
func backUpFile(path string) (restore func() error) {
	before, err := os.ReadFile(path)
	return func() error {
		if now, _ := os.ReadFile(path); err != nil || bytes.Equal(now, before) {
			return nil
		}
		return textfile.Publish(path, before)
	}
}

func (p *Proxy) checkSuccessor(next *config.Bootstrap) error {
	if !p.bootstrap.IsShortFile() || !next.IsShortFile() {
		return errors.New("only a short file can be reloaded, and only by another; restart, or change a bootstrap's resources over xDS")
	}
	quiet := p.options
	quiet.log = slog.New(slog.DiscardHandler)
	trial, err := build(next, quiet)
	if err != nil {
		return err
	}
	trial.release()
	if !proto.Equal(p.bootstrap.Proto().GetAdmin(), next.Proto().GetAdmin()) {
		return fmt.Errorf("%s: the admin port cannot change while the proxy runs; restart it", next.Locate("admin"))
	}
	return nil
}

// prepareSources starts next's sources beside those in use, and waits for them. One that fails
// where its predecessor works is a reason to keep the old file. The caller releases the resource.
func (p *Proxy) prepareSources(ctx context.Context, next *config.Bootstrap) (sources *source.Set, resource *compile.Resource, err error) {
	p.services.Discovery.Update(func() {
		resource = compile.NewResource(p.services.Env, "")
		sources = p.compileSources(resource.Scope().Field("bootstrap_extensions"), next.Proto().GetBootstrapExtensions())
		err = resource.Start()
	})
	ctx, cancel := context.WithTimeout(ctx, sourcePatience)
	defer cancel()
	for _, name := range sources.Names() {
		feed, previous := sources.Lookup(name), p.named.Lookup(name)
		if feed == previous || sources.Optional(name) {
			continue
		}
		if failure := feed.Answer(ctx); failure != nil && previous != nil && previous.Status().Held {
			at := compile.Path("bootstrap_extensions[0].typed_config.secrets").Key(name)
			err = errors.Join(err, fmt.Errorf("%s: %w", next.Locate(string(at)), failure))
		}
	}
	return sources, resource, err
}

// apply makes each part before those that refer to it, and removes it after them.
func (p *Proxy) apply(ctx context.Context, cfg *config.Bootstrap, sources, previous *source.Set) (err error) {
	clusters, listeners := cfg.Proto().GetStaticResources().GetClusters(), cfg.Proto().GetStaticResources().GetListeners()
	p.services.Discovery.Update(func() {
		// The clusters in service get a redefined secret at once, so first those go whose host is not to have it.
		for _, secret := range sources.Names() {
			if old := previous.Lookup(secret); old != nil && old != sources.Lookup(secret) {
				p.clusterSet.RetainStatic(p.mayHave(secret, clusters))
			}
		}
		sources.Offer(p.services.Secrets)
		err = updateStatic(p.clusterSet, cfg, "clusters", clusters)
	})
	if err == nil {
		err = p.clusterSet.WaitWarm(ctx)
	}
	if err == nil {
		p.services.Discovery.Update(func() {
			// First, so that an address can pass from one listener to another.
			p.listeners.Set().RetainStatic(func(name string) bool { return isNamedIn(listeners)(name) && !p.yieldsAddress(name, listeners) })
			err = updateStatic(p.listeners.Set(), cfg, "listeners", listeners)
		})
	}
	if err == nil {
		err = p.listeners.Set().WaitWarm(ctx)
	}
	if err == nil {
		p.services.Discovery.Update(func() { p.clusterSet.RetainStatic(isNamedIn(clusters)) })
	}
	return err
}

// yieldsAddress reports whether another of next is to have a listener's present address.
func (p *Proxy) yieldsAddress(name string, next []*listenerv3.Listener) bool {
	active := p.listeners.Set().Entry(name).Active
	return active != nil && active.Config.GetAddress().GetSocketAddress().GetPortValue() != 0 &&
		slices.ContainsFunc(next, func(other *listenerv3.Listener) bool {
			return other.GetName() != name && proto.Equal(other.GetAddress(), active.Config.GetAddress())
		})
}

// mayHave reports whether a cluster sends a secret only to those to which next sends it too.
func (p *Proxy) mayHave(secret string, next []*clusterv3.Cluster) func(cluster string) bool {
	host := func(c *clusterv3.Cluster) string { return shortfile.Recipient(c.GetName(), secret) }
	intermediary := func(c *clusterv3.Cluster) string { return shortfile.Intermediary(c, secret) }
	return func(name string) bool {
		for _, version := range p.clusterSet.Entry(name).Versions() {
			for _, recipient := range []func(*clusterv3.Cluster) string{host, intermediary} {
				if old := recipient(version.Config); old != "" && !slices.ContainsFunc(next, func(c *clusterv3.Cluster) bool { return recipient(c) == old }) {
					return false
				}
			}
		}
		return true
	}
}

type namedResource interface {
	proto.Message
	GetName() string
}

func updateStatic[Config namedResource, Compiled any](set *staging.Set[Config, Compiled], cfg *config.Bootstrap, list string, resources []Config) error {
	for i, resource := range resources {
		if err := set.UpdateStatic(resource.GetName(), resource); err != nil {
			return fmt.Errorf("%s: %w", cfg.Locate(string(staticPath(list, i))), err)
		}
	}
	return nil
}

func isNamedIn[Config namedResource](resources []Config) func(string) bool {
	return func(name string) bool {
		return slices.ContainsFunc(resources, func(resource Config) bool { return resource.GetName() == name })
	}
}
