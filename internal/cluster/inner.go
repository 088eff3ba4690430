package cluster

import (
	"encoding/binary"
	"maps"
	"net"

	internalv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/internal_upstream/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/cluster/pool"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/socket"
)

// internalAddress is an internal listener. id tells apart the endpoints that share one.
type internalAddress struct{ listener, id string }

func (a internalAddress) Network() string { return socket.InternalAddr(a.listener).Network() }
func (a internalAddress) String() string  { return socket.InternalAddr(a.listener).String() + a.id }

func (a internalAddress) connect(listeners extension.InternalListeners, with extension.Handover) (net.Conn, error) {
	conn, err := listeners.Connect(a.listener, with)
	if err != nil {
		return nil, &message.UpstreamError{Reason: message.ConnectFailure, Err: err}
	}
	return &renamedConn{Conn: conn, remote: a}, nil
}

// metadata is filter metadata, by namespace.
type metadata map[string]*structpb.Struct

func (m metadata) equal(other metadata) bool {
	return maps.EqualFunc(m, other, func(a, b *structpb.Struct) bool { return proto.Equal(a, b) })
}

// passthrough is a compiled internal_upstream transport socket.
type passthrough struct {
	sources []*internalv3.InternalUpstreamTransport_MetadataValueSource
	cluster metadata
}

// collect returns what is passed on for an endpoint. Of two sources for a namespace, the later wins.
func (p *passthrough) collect(host metadata) metadata {
	if p == nil {
		return nil
	}
	passed := make(metadata, len(p.sources))
	for _, source := range p.sources {
		from := host
		if source.GetKind().GetCluster() != nil {
			from = p.cluster
		}
		if value, ok := from[source.GetName()]; ok {
			passed[source.GetName()] = value
		}
	}
	return passed
}

// describeCaller puts in key all that an internal listener learns of the caller, so that
// a connection serves only callers of whom it would have learnt the same.
func (e *endpoint) describeCaller(key *pool.Key, info *message.Info) {
	if info.Conn != nil {
		key.Hops = info.Conn.Hops
	}
	if e.socket.passthrough != nil {
		key.State = encodeState(stateOf(info).Shared())
	}
}

func (e *endpoint) handover(key pool.Key) extension.Handover {
	with := extension.Handover{State: decodeState(key.State), Hops: key.Hops}
	if len(e.passed) > 0 {
		// The listener's filters may add to it.
		with.Metadata = make(metadata, len(e.passed))
		for namespace, value := range e.passed {
			with.Metadata[namespace] = proto.CloneOf(value)
		}
	}
	return with
}

func stateOf(info *message.Info) message.State {
	if info.State == nil && info.Conn != nil {
		return info.Conn.State
	}
	return info.State
}

// An encoded entry starts with its Sharing and these marks, in one byte.
const (
	readOnlyMark = 0x40
	secretMark   = 0x80
)

// encodeState gives each text its length, so that no value can pass for several.
func encodeState(state message.State) string {
	var encoded []byte
	for _, entry := range state {
		marks := byte(entry.Sharing)
		if entry.ReadOnly {
			marks |= readOnlyMark
		}
		if entry.Secret {
			marks |= secretMark
		}
		encoded = append(encoded, marks)
		for _, text := range [...]string{entry.Key, entry.Value} {
			encoded = append(binary.BigEndian.AppendUint32(encoded, uint32(len(text))), text...)
		}
	}
	return string(encoded)
}

func decodeState(encoded string) (state message.State) {
	take := func(n uint32) (taken string) {
		taken, encoded = encoded[:n], encoded[n:]
		return taken
	}
	text := func() string { return take(binary.BigEndian.Uint32([]byte(take(4)))) }
	for encoded != "" {
		marks := take(1)[0]
		state = append(state, message.StateEntry{
			Key: text(), Value: text(), Sharing: message.Sharing(marks &^ (readOnlyMark | secretMark)),
			ReadOnly: marks&readOnlyMark != 0, Secret: marks&secretMark != 0,
		})
	}
	return state
}
