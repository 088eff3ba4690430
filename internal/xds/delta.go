package xds

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

// delta is the incremental protocol: each request says what has changed.
type delta struct{}

func (delta) verb() string { return "Delta" }

func (delta) receive(stream grpc.ClientStream, kindOf func(url string) Type) (*response, error) {
	resp := new(discoveryv3.DeltaDiscoveryResponse)
	if err := stream.RecvMsg(resp); err != nil {
		return nil, err
	}
	return kindOf(resp.GetTypeUrl()).decodeDelta(resp), nil
}

// note has nothing to do, as a delta server heeds every request.
func (delta) note(*topic, *response) {}

func (p delta) requests(t *topic, wanted interest, node func() *corev3.Node) []proto.Message {
	talk := &t.talk
	var requests []proto.Message
	if t.demand != nil {
		requests = t.demand.requests(t, node)
	} else if !talk.opened || talk.stale && !wanted.equal(talk.asked) {
		requests = append(requests, p.change(t, wanted, node()))
	}
	for _, a := range talk.answers {
		requests = append(requests, p.reply(t.kind.URL(), a, node()))
	}
	talk.answers = nil
	return requests
}

func (delta) change(t *topic, wanted interest, node *corev3.Node) proto.Message {
	talk := &t.talk
	req := &discoveryv3.DeltaDiscoveryRequest{Node: node, TypeUrl: t.kind.URL()}
	if !talk.opened {
		req.InitialResourceVersions = heldVersions(t)
	}
	added, dropped := wanted.without(talk.asked), talk.asked.without(wanted)
	// A wildcard is spelled out when names first join it.
	added.wildcard = added.wildcard || wanted.wildcard && !talk.explicit
	if talk.ask(wanted); talk.explicit {
		req.ResourceNamesSubscribe, req.ResourceNamesUnsubscribe = added.spelled(), dropped.spelled()
	}
	return req
}

// heldVersions tells a new stream what it need not send. A resource from a rejected update
// may be in use all the same, so it is listed, but without a version. The server then sends
// it again, or says that it is gone, which it would not of a name that it had not heard.
func heldVersions(t *topic) map[string]string {
	versions := make(map[string]string, len(t.held))
	for name, h := range t.held {
		switch {
		case h.expired:
		case h.confirmed():
			versions[name] = h.latest.Version
		default:
			versions[name] = ""
		}
	}
	return versions
}

func (delta) reply(url string, a answer, node *corev3.Node) proto.Message {
	return &discoveryv3.DeltaDiscoveryRequest{Node: node, TypeUrl: url, ResponseNonce: a.nonce, ErrorDetail: a.detail}
}
