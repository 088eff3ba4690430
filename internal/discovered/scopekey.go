package discovered

import (
	"encoding/binary"
	"strings"

	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/matcher"
	"github.com/sendling/sendling/internal/message"
)

type (
	extractorConfig = hcmv3.ScopedRoutes_ScopeKeyBuilder_FragmentBuilder_HeaderValueExtractor
	elementConfig   = hcmv3.ScopedRoutes_ScopeKeyBuilder_FragmentBuilder_HeaderValueExtractor_KvElement
)

// keyBuilder makes a request's scope key, one fragment from each extractor.
type keyBuilder []extractor

// extractor takes one element of a header's first value.
type extractor struct {
	header string
	// separator is empty if the whole value is one element.
	separator string
	index     int
	// pair, if not nil, picks the element by its key, in place of index.
	pair *elementConfig
}

func compileKeyBuilder(s compile.Scope, cfg *hcmv3.ScopedRoutes_ScopeKeyBuilder) (builder keyBuilder) {
	for i, fragment := range cfg.GetFragments() {
		at, e := s.Field("fragments").Index(i).Field("header_value_extractor"), fragment.GetHeaderValueExtractor()
		switch {
		case e.GetExtractType() == nil:
			at.Fail("it does not say which part of the header to take", "set index or element")
		case e.GetIndex() > 0 && e.GetElementSeparator() == "":
			at.Field("index").Fail("without a separator there is only element 0", "set element_separator")
		}
		builder = append(builder, extractor{matcher.LowerASCII(e.GetName()), e.GetElementSeparator(), int(e.GetIndex()), e.GetElement()})
	}
	return builder
}

// appendKey returns false if the request lacks a fragment.
func (b keyBuilder) appendKey(key []byte, req *message.Request) ([]byte, bool) {
	for i := range b {
		fragment, ok := b[i].extract(req)
		if !ok {
			return nil, false
		}
		key = appendFragment(key, fragment)
	}
	return key, true
}

// appendFragment puts the length first, so that no fragment can pass for two.
func appendFragment(key []byte, fragment string) []byte {
	return append(binary.AppendUvarint(key, uint64(len(fragment))), fragment...)
}

func configuredKey(cfg *routev3.ScopedRouteConfiguration_Key) string {
	var key []byte
	for _, fragment := range cfg.GetFragments() {
		key = appendFragment(key, fragment.GetStringKey())
	}
	return string(key)
}

func (e *extractor) extract(req *message.Request) (string, bool) {
	rest, more := e.value(req)
	for i := 0; more; i++ {
		element := rest
		if more = e.separator != ""; more {
			element, rest, more = strings.Cut(rest, e.separator)
		}
		if e.pair == nil {
			if i == e.index {
				return element, true
			}
		} else if key, value, _ := strings.Cut(element, e.pair.GetSeparator()); key == e.pair.GetKey() {
			return value, true
		}
	}
	return "", false
}

func (e *extractor) value(req *message.Request) (string, bool) {
	if e.header == "host" || strings.HasPrefix(e.header, ":") {
		return req.Lookup(e.header)
	}
	return req.Header.Lookup(e.header)
}
