package format

import (
	"iter"
	"net/netip"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/istio/peer"
	"github.com/sendling/sendling/internal/message"
)

// compileFilterState compiles FILTER_STATE(KEY), with :PLAIN, :TYPED or :FIELD:NAME after the key.
func compileFilterState(c call) reader {
	key, form, _ := strings.Cut(c.argument, ":")
	render := stateRenderer(form)
	if peerKey, ok := peer.KeyOf(key); ok {
		key = peerKey
		if name, ok := strings.CutPrefix(form, "FIELD:"); ok {
			return compilePeerField(c, key, name)
		}
	}
	if key == "" || render == nil {
		c.fail("needs a key, and then PLAIN, TYPED, FIELD:ip or FIELD:port", "write %FILTER_STATE(key:PLAIN)%")
		return nil
	}
	return func(in Input) value { return in.state(key, render) }
}

func compilePeerField(c call, key, name string) reader {
	if _, known := new(peer.Peer).Field(name); !known {
		c.fail("names no field of an Istio peer", "write one such as workload, namespace, cluster, service, revision, app or version")
		return nil
	}
	render := func(s string) value {
		p := peer.Text(s).Peer()
		if field, _ := p.Field(name); field != "" {
			return text(field)
		}
		return value{}
	}
	return func(in Input) value { return in.state(key, render) }
}

// stateEntry looks at the upstream connection too for an Istio peer, since a proxied connection may learn that late.
func (in Input) stateEntry(key string) (message.StateEntry, bool) {
	if i := slices.IndexFunc(in.Info.State, func(entry message.StateEntry) bool { return entry.Key == key }); i >= 0 {
		return in.Info.State[i], true
	}
	if key != peer.UpstreamKey {
		return message.StateEntry{}, false
	}
	upstream := peer.Upstream(in.Info)
	return message.StateEntry{Key: key, Value: string(upstream)}, upstream != ""
}

func (in Input) state(key string, render func(string) value) value {
	entry, ok := in.stateEntry(key)
	if !ok {
		return value{}
	}
	v := render(entry.Value)
	switch {
	case v.kind == missingKind:
	case entry.Secret:
		v.secrecy = injected
	default:
		v.secrecy = mayHoldQuery // It may have been made from a path.
	}
	return v
}

// States yields the filter state that there is of these keys, redacted and in valid UTF-8.
func (in Input) States(keys []string) iter.Seq2[string, string] {
	return func(yield func(key, text string) bool) {
		for _, key := range keys {
			if v := in.state(key, text); v.kind != missingKind && !yield(key, in.entryText(v)) {
				return
			}
		}
	}
}

func stateRenderer(form string) func(string) value {
	switch form {
	case "PLAIN":
		return text
	case "", "TYPED":
		return func(s string) value { return asJSON(structpb.NewStringValue(s)) }
	case "FIELD:ip":
		return ofAddrPort(func(a netip.AddrPort) value { return text(a.Addr().String()) })
	case "FIELD:port":
		return ofAddrPort(func(a netip.AddrPort) value { return number(int64(a.Port())) })
	}
	return nil
}

func ofAddrPort(render func(netip.AddrPort) value) func(string) value {
	return func(s string) value {
		parsed, err := netip.ParseAddrPort(s)
		if err != nil {
			return value{}
		}
		return render(parsed)
	}
}
