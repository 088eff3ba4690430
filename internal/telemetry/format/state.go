package format

import (
	"iter"
	"net/netip"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/message"
)

// compileFilterState compiles FILTER_STATE(KEY), with :PLAIN, :TYPED or :FIELD:NAME after the key.
func compileFilterState(c call) reader {
	key, form, _ := strings.Cut(c.argument, ":")
	render := stateRenderer(form)
	if key == "" || render == nil {
		c.fail("needs a key, and then PLAIN, TYPED, FIELD:ip or FIELD:port", "write %FILTER_STATE(key:PLAIN)%")
		return nil
	}
	return func(in Input) value { return in.state(key, render) }
}

func (in Input) state(key string, render func(string) value) value {
	i := slices.IndexFunc(in.Info.State, func(entry message.StateEntry) bool { return entry.Key == key })
	if i < 0 {
		return value{}
	}
	entry := in.Info.State[i]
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
