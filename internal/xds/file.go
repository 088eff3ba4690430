package xds

import (
	"context"
	"fmt"
	"slices"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/document"
	"github.com/sendling/sendling/internal/filewatch"
)

// fileTransport reads a DiscoveryResponse from a file, and again whenever it changes.
type fileTransport struct {
	files  *filewatch.Watcher
	config *corev3.PathConfigSource
	// field is the ConfigSource's field that names the file.
	field string
}

func (t *fileTransport) String() string { return fmt.Sprintf("file %q", t.config.GetPath()) }

func (t *fileTransport) prepare(s compile.Scope, sub *Subscription) func(context.Context) {
	target := filewatch.Target{Seen: new(filewatch.Snapshot), Poll: t.config.GetPollInterval().AsDuration()}
	if directory := t.config.GetWatchedDirectory(); directory != nil {
		target.Directories = []string{directory.GetPath()}
	}
	sub.attempts.Inc()
	if _, err := t.load(sub, target.Seen); err != nil {
		s.Field(t.field).Fail(err.Error(), "name a file that holds a usable DiscoveryResponse, in YAML or JSON")
		return nil
	}
	return func(ctx context.Context) {
		t.files.Follow(ctx, target, func(snapshot *filewatch.Snapshot) bool { return t.reload(sub, snapshot) })
	}
}

func (t *fileTransport) reload(sub *Subscription, snapshot *filewatch.Snapshot) bool {
	sub.attempts.Inc()
	if _, err := snapshot.Read(t.config.GetPath()); err != nil {
		sub.fail(err)
		return false
	}
	version, err := t.load(sub, snapshot)
	if err != nil {
		sub.reject(version, err)
	}
	return err == nil
}

func (t *fileTransport) load(sub *Subscription, snapshot *filewatch.Snapshot) (version string, err error) {
	data, err := snapshot.Read(t.config.GetPath())
	if err != nil {
		return "", err
	}
	resp := new(discoveryv3.DiscoveryResponse)
	doc, err := document.Decode(t.config.GetPath(), data, resp)
	if err == nil {
		err = doc.Err()
	}
	if err != nil {
		return "", err
	}
	resources, err := sub.watch.Type.decode(resp)
	if err == nil {
		err = requireNames(resources, sub.watch.Names)
	}
	if err == nil {
		err = sub.deliver(resp.GetVersionInfo(), resources)
	}
	if err != nil {
		err = fmt.Errorf("%s: %w", t.config.GetPath(), err)
	}
	return resp.GetVersionInfo(), err
}

// requireNames refuses a file that lacks a resource. Unlike a server, it will not send it later.
func requireNames(resources []Resource, wanted []string) error {
	var present []string
	for _, resource := range resources {
		if resource.Message != nil {
			present = append(present, resource.Name)
		}
	}
	for _, name := range wanted {
		if !slices.Contains(present, name) {
			return fmt.Errorf("no resource is named %q; the file has %q", name, present)
		}
	}
	return nil
}
