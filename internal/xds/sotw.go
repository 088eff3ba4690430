package xds

import (
	"slices"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

// sotw is the state-of-the-world protocol: each request says all that is wanted.
type sotw struct{}

func (sotw) verb() string { return "Stream" }

func (sotw) receive(stream grpc.ClientStream, kindOf func(url string) Type) (*response, error) {
	resp := new(discoveryv3.DiscoveryResponse)
	if err := stream.RecvMsg(resp); err != nil {
		return nil, err
	}
	return kindOf(resp.GetTypeUrl()).decodeState(resp), nil
}

// note looks out for resources that the server will not send when they are next watched.
// It ignores a request that crosses its response, and so may have missed that a name was
// dropped. And some servers answer an empty list with everything.
func (sotw) note(t *topic, resp *response) {
	talk := &t.talk
	talk.doubtful, talk.dropped = talk.dropped, nil
	for _, resource := range resp.resources {
		if !t.keeps(resource.Name) {
			talk.doubtful = append(talk.doubtful, resource.Name)
		}
	}
}

func (p sotw) requests(t *topic, wanted interest, node func() *corev3.Node) []proto.Message {
	talk := &t.talk
	switch {
	case !talk.opened:
		talk.version = t.resumeVersion()
	case len(talk.answers) > 0:
		if slices.ContainsFunc(talk.answers, func(a answer) bool { return a.detail == nil }) {
			talk.version = t.version
		}
	case wanted.equal(talk.asked) && !talk.repeat:
		return nil
	}
	var requests []proto.Message
	if lost := p.lost(t, wanted); len(lost.names) > 0 {
		// Dropping them in a request that the server cannot ignore makes the next one ask afresh.
		rest := wanted.without(lost)
		if rest.empty() {
			rest = talk.asked.without(lost)
		}
		requests = append(requests, p.request(t, rest, node()))
	}
	if len(talk.answers) == 0 && !wanted.wildcard {
		talk.dropped = append(talk.dropped, talk.asked.without(wanted).names...)
	}
	return append(requests, p.request(t, wanted, node()))
}

// lost returns the doubtful names that are wanted again, and the wildcard that would cover them.
func (sotw) lost(t *topic, wanted interest) interest {
	names := slices.DeleteFunc(t.talk.doubtful, func(name string) bool { return !wanted.covers(name) || t.held[name] != nil })
	t.talk.doubtful = nil
	if !t.talk.explicit {
		return interest{}
	}
	slices.Sort(names)
	return interest{wildcard: true, names: names}
}

// request answers the last response alone, since a request supersedes those before it.
func (sotw) request(t *topic, wanted interest, node *corev3.Node) proto.Message {
	talk := &t.talk
	talk.ask(wanted)
	req := &discoveryv3.DiscoveryRequest{Node: node, TypeUrl: t.kind.URL(), VersionInfo: talk.version, ResponseNonce: talk.last.nonce}
	if talk.explicit {
		req.ResourceNames = wanted.spelled()
	}
	if len(talk.answers) > 0 {
		req.ErrorDetail, talk.answers = talk.last.detail, nil
	}
	return req
}

func (sotw) reply(url string, a answer, node *corev3.Node) proto.Message {
	return &discoveryv3.DiscoveryRequest{Node: node, TypeUrl: url, ResponseNonce: a.nonce, ErrorDetail: a.detail}
}
