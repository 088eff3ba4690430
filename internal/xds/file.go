package xds

import (
	"context"
	"errors"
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
	config *corev3.PathConfigSource
	// field is the ConfigSource's field that names the file.
	field string
}

// refusedFile may have lacked only a cluster, whose own file was changed with it and read later.
type refusedFile struct {
	topic *topic
	resp  *response
}

func (ft *fileTransport) String() string { return fmt.Sprintf("file %q", ft.config.GetPath()) }

func (ft *fileTransport) prepare(s compile.Scope, t *topic) {
	f := t.feed
	f.file = new(filewatch.Snapshot)
	f.countAttempt()
	data, err := f.file.Read(ft.config.GetPath())
	if err == nil {
		f.reach()
		resp := ft.decode(f.client, data, t.kind, t.wanted().names)
		if err = t.receive(resp); err != nil && resp.err == nil {
			err = fmt.Errorf("%s: %w", ft.config.GetPath(), err)
		}
	}
	if errors.Is(err, errUnfilled) {
		// Whatever fills the file may start after the proxy.
		s.Field(ft.field).Warn(err.Error() + "; it is read again when it changes")
	} else if err != nil {
		s.Field(ft.field).Fail(err.Error(), "name a file that holds a usable DiscoveryResponse, in YAML or JSON")
	}
}

func (ft *fileTransport) run(ctx context.Context, f *feed) {
	target := filewatch.Target{Seen: f.file, Poll: ft.config.GetPollInterval().AsDuration()}
	if directory := ft.config.GetWatchedDirectory(); directory != nil {
		target.Directories = []string{directory.GetPath()}
	}
	t := f.topics[0]
	var names []string
	f.client.Update(func() { names = t.wanted().names })
	defer f.client.Update(func() { f.client.forgetRefusedFile(t) })
	f.client.opts.Files.Follow(ctx, target, func(snapshot *filewatch.Snapshot) bool {
		var resp *response
		data, err := snapshot.Read(ft.config.GetPath())
		if err == nil {
			resp = ft.decode(f.client, data, t.kind, names)
		}
		f.client.updateUnlessDone(ctx, func() {
			if f.countAttempt(); err != nil {
				f.fail(err)
				return
			}
			f.reach()
			err = f.client.offerFile(t, resp)
		})
		return err == nil
	})
}

// offerFile returns the reason to reject a file's new content.
func (c *Client) offerFile(t *topic, resp *response) error {
	c.forgetRefusedFile(t)
	err := t.receive(resp)
	switch {
	case resp.err != nil:
	case t.kind == ClusterType():
		for _, refused := range slices.Clone(c.refusedFiles) {
			_ = c.offerFile(refused.topic, refused.resp) // A rejection is recorded.
		}
	case err != nil:
		c.refusedFiles = append(c.refusedFiles, refusedFile{t, resp})
	}
	return err
}

func (c *Client) forgetRefusedFile(t *topic) {
	c.refusedFiles = slices.DeleteFunc(c.refusedFiles, func(refused refusedFile) bool { return refused.topic == t })
}

func (ft *fileTransport) decode(c *Client, data []byte, kind Type, names []string) *response {
	var opts []document.Option
	if c.opts.LenientFiles {
		opts = append(opts, document.FromServer)
	}
	state := new(discoveryv3.DiscoveryResponse)
	warnings, err := decodeDocument(ft.config.GetPath(), data, state, opts...)
	for _, warning := range warnings {
		c.opts.Log.Warn(warning)
	}
	if err != nil {
		return &response{version: state.GetVersionInfo(), err: err}
	}
	resp := kind.decodeState(state)
	if resp.err == nil {
		resp.err = requireNames(resp.resources, names)
	}
	if resp.err != nil {
		resp.err = fmt.Errorf("%s: %w", ft.config.GetPath(), resp.err)
	}
	return resp
}

func decodeDocument(name string, data []byte, into *discoveryv3.DiscoveryResponse, opts ...document.Option) (warnings []string, err error) {
	doc, err := document.Decode(name, data, into, opts...)
	if err != nil {
		return nil, err
	}
	return doc.Warnings(), doc.Err()
}

var errUnfilled = errors.New("the file holds no resources")

// requireNames refuses a file that lacks a resource. Unlike a server, it will not send it later.
func requireNames(resources []Resource, wanted []string) error {
	if len(resources) == 0 && len(wanted) > 0 {
		return fmt.Errorf("%w, so none is named %q", errUnfilled, wanted[0])
	}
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
