package xds_test

import (
	"fmt"
	"slices"
	"strings"
	"testing/synctest"

	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	statuspb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/xds"
	"github.com/sendling/sendling/internal/xds/xdstest"
)

// peer is the server's end of a stream, which reads all that the client sends.
type peer struct {
	*xdstest.Stream
	t        tester
	requests chan proto.Message
}

func acceptPeer(t tester, script xdstest.Script) *peer {
	p := &peer{Stream: <-script, t: t, requests: make(chan proto.Message, 4096)}
	go func() {
		for {
			var req proto.Message = new(discoveryv3.DiscoveryRequest)
			if strings.Contains(p.Request.Path, "/Delta") {
				req = new(discoveryv3.DeltaDiscoveryRequest)
			}
			if p.Read(req) != nil {
				return
			}
			p.requests <- req
		}
	}()
	return p
}

// take returns the requests that came since it was last called.
func (p *peer) take() []proto.Message {
	synctest.Wait()
	var all []proto.Message
	for len(p.requests) > 0 {
		all = append(all, <-p.requests)
	}
	return all
}

func (p *peer) expect(want ...string) {
	p.t.Helper()
	var got []string
	for _, req := range p.take() {
		got = append(got, describe(req))
	}
	if !slices.Equal(got, want) {
		p.t.Errorf("requests = %q, want %q", got, want)
	}
}

// describe gives a request's type and those of its fields that are set.
func describe(msg proto.Message) string {
	common := msg.(interface {
		GetTypeUrl() string
		GetResponseNonce() string
		GetErrorDetail() *statuspb.Status
	})
	text := common.GetTypeUrl()[strings.LastIndex(common.GetTypeUrl(), ".")+1:]
	add := func(label, value string) {
		if value != "" && value != "[]" && value != "map[]" {
			text += " " + label + value
		}
	}
	switch req := msg.(type) {
	case *discoveryv3.DiscoveryRequest:
		add("", fmt.Sprint(req.GetResourceNames()))
		add("v", req.GetVersionInfo())
	case *discoveryv3.DeltaDiscoveryRequest:
		add("+", fmt.Sprint(req.GetResourceNamesSubscribe()))
		add("-", fmt.Sprint(req.GetResourceNamesUnsubscribe()))
		add("", fmt.Sprint(req.GetInitialResourceVersions()))
	}
	add("n", common.GetResponseNonce())
	add("NACK ", common.GetErrorDetail().GetMessage())
	return text
}

// state sends a state-of-the-world response whose nonce is its version.
func (p *peer) state(kind xds.Type, version string, resources ...proto.Message) {
	resp := &discoveryv3.DiscoveryResponse{TypeUrl: kind.URL(), VersionInfo: version, Nonce: version}
	for _, resource := range resources {
		resp.Resources = append(resp.Resources, pack(p.t, resource))
	}
	must(p.t, p.Write(resp))
}

// delta sends a delta response whose nonce is its version.
func (p *peer) delta(kind xds.Type, version string, removed []string, resources ...*discoveryv3.Resource) {
	must(p.t, p.Write(&discoveryv3.DeltaDiscoveryResponse{
		TypeUrl: kind.URL(), SystemVersionInfo: version, Nonce: version, Resources: resources, RemovedResources: removed,
	}))
}

// versioned wraps a cluster, whose content is its version too.
func (p *peer) versioned(name, content string) *discoveryv3.Resource {
	return &discoveryv3.Resource{Name: name, Version: content, Resource: pack(p.t, cluster(name, content))}
}
