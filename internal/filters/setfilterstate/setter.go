package setfilterstate

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/common/set_filter_state/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// setters run in order, and each sees what those before it set.
type setters []setter

type setter struct {
	// entry lacks only its value.
	entry                          message.StateEntry
	template                       *format.Template
	isAddress, isPort, skipIfEmpty bool
}

// isAddressKey reports whether a well-known key, which is its own factory too, holds ip:port.
func isAddressKey(key string) bool {
	switch key {
	case "envoy.filters.listener.original_dst.local_ip", "envoy.filters.listener.original_dst.remote_ip",
		"envoy.network.transport_socket.original_dst_address":
		return true
	}
	return false
}

func isTextFactory(name string) bool {
	return name == "envoy.string" || name == "istio.hashable_string" || name == message.DynamicHostKey
}

func compileSetters(s compile.Scope, list []*commonv3.FilterStateValue) (all setters) {
	for i, cfg := range list {
		all = append(all, compileSetter(s.Index(i), cfg))
	}
	return all
}

func compileSetter(s compile.Scope, cfg *commonv3.FilterStateValue) setter {
	key := cfg.GetObjectKey()
	factory := cmp.Or(cfg.GetFactoryKey(), key)
	switch {
	case isAddressKey(key) && !isAddressKey(factory):
		s.Field("factory_key").Failf("remove factory_key", "key %q holds an address, which factory %q does not make", key, factory)
	case key == message.DynamicPortKey && factory != key:
		s.Field("factory_key").Failf("remove factory_key", "key %q holds a port, which factory %q does not make", key, factory)
	case factory == message.DynamicPortKey && (key == factory || !strings.HasPrefix(key, "envoy.")):
	case strings.HasPrefix(key, "envoy.") && !isAddressKey(key) && !isTextFactory(key):
		s.Field("object_key").Failf(`remove it, or for a value of your own choose a key outside "envoy."`,
			"key %q may steer Envoy, but nothing here would act on it", key)
	case !isAddressKey(factory) && !isTextFactory(factory):
		s.Field("factory_key").Failf("set factory_key to envoy.string", "there is no factory named %q", factory)
	}
	return setter{
		entry:       message.StateEntry{Key: key, Sharing: sharing(cfg.GetSharedWithUpstream()), ReadOnly: cfg.GetReadOnly()},
		template:    compileTemplate(s.Field("format_string"), cfg.GetFormatString()),
		isAddress:   isAddressKey(factory),
		isPort:      factory == message.DynamicPortKey,
		skipIfEmpty: cfg.GetSkipIfEmpty(),
	}
}

func sharing(cfg commonv3.FilterStateValue_SharedWithUpstream) message.Sharing {
	switch cfg {
	case commonv3.FilterStateValue_ONCE:
		return message.SharedOnce
	case commonv3.FilterStateValue_TRANSITIVE:
		return message.SharedTransitively
	}
	return message.NotShared
}

func compileTemplate(s compile.Scope, cfg *corev3.SubstitutionFormatString) *format.Template {
	if len(cfg.GetFormatters()) > 0 {
		s.Field("formatters").Fail("filter state takes no formatters", "remove them; the commands that are supported are built in")
	}
	if cfg.GetJsonFormat() != nil {
		s.Field("json_format").Fail("filter state holds only text", "use text_format_source")
	}
	at, text := s.Field("text_format"), cfg.GetTextFormat()
	if source := cfg.GetTextFormatSource(); source != nil {
		at = s.Field("text_format_source")
		data, _ := compile.DataSource(at, source)
		text = string(data)
	}
	return format.CompileText(at, text, format.Options{OmitEmpty: cfg.GetOmitEmptyValues()})
}

func (all setters) apply(in format.Input) {
	for i := range all {
		if entry, ok := all[i].evaluate(in); ok {
			in.Info.State = in.Info.State.With(entry)
		}
	}
}

// evaluate returns false where Envoy would leave the state as it is.
func (s *setter) evaluate(in format.Input) (entry message.StateEntry, ok bool) {
	entry = s.entry
	if slices.ContainsFunc(in.Info.State, func(old message.StateEntry) bool { return old.Key == entry.Key && old.ReadOnly }) {
		return entry, false
	}
	value := s.template.Evaluate(in)
	entry.Value, entry.Secret = value.Text, value.Secret
	if s.isAddress {
		address, err := netip.ParseAddrPort(value.Text)
		entry.Value = address.String()
		return entry, err == nil
	}
	if s.isPort {
		_, err := strconv.ParseUint(value.Text, 10, 32)
		return entry, err == nil
	}
	return entry, value.Text != "" || !s.skipIfEmpty
}
