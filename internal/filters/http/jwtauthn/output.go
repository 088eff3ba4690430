package jwtauthn

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"maps"
	"math"
	"strconv"
	"strings"

	jwtv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/jwt_authn/v3"
	"golang.org/x/net/http/httpguts"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

const metadataNamespace = "envoy.filters.http.jwt_authn"

// outputs say what a provider passes on. An empty name turns its output off.
type outputs struct {
	forward, padPayload, clearRouteCache bool

	payloadHeader string
	claimHeaders  []claimHeader

	payloadKey, headerKey, failureKey string
	spaceDelimitedClaims              []string
}

type claimHeader struct {
	name string
	path []string
}

func compileOutputs(s compile.Scope, cfg *jwtv3.JwtProvider) outputs {
	o := outputs{
		forward:              cfg.GetForward(),
		padPayload:           cfg.GetPadForwardPayloadHeader(),
		clearRouteCache:      cfg.GetClearRouteCache(),
		payloadKey:           cfg.GetPayloadInMetadata(),
		headerKey:            cfg.GetHeaderInMetadata(),
		failureKey:           cfg.GetFailedStatusInMetadata(),
		spaceDelimitedClaims: cfg.GetNormalizePayloadInMetadata().GetSpaceDelimitedClaims(),
	}
	if name := cfg.GetForwardPayloadHeader(); name != "" {
		o.payloadHeader = compileOutputHeader(s.Field("forward_payload_header"), name)
	}
	for i, claim := range cfg.GetClaimToHeaders() {
		o.claimHeaders = append(o.claimHeaders, compileClaimHeader(s.Field("claim_to_headers").Index(i), claim))
	}
	return o
}

func compileClaimHeader(s compile.Scope, cfg *jwtv3.JwtClaimToHeader) claimHeader {
	c := claimHeader{name: compileOutputHeader(s.Field("header_name"), cfg.GetHeaderName())}
	for _, segment := range cfg.GetClaimPath() {
		c.path = append(c.path, segment.GetKey())
	}
	if (cfg.GetClaimName() == "") == (len(c.path) == 0) {
		s.Fail("exactly one of claim_name and claim_path is needed", "use claim_path if a claim's own name has a dot, else claim_name")
	} else if len(c.path) == 0 {
		c.path = strings.Split(cfg.GetClaimName(), ".")
	}
	return c
}

func compileOutputHeader(s compile.Scope, name string) string {
	if name = compile.HeaderName(s, name); codec.IsFramingField(name) {
		s.Failf("choose another header", "header %q frames or addresses the request, so a token cannot fill it", name)
	}
	return name
}

func (o *outputs) headerNames() []string {
	var names []string
	if o.payloadHeader != "" {
		names = append(names, o.payloadHeader)
	}
	for _, c := range o.claimHeaders {
		names = append(names, c.name)
	}
	return names
}

// rendered is one token's outputs. Requests share it, so it is never changed.
type rendered struct {
	fields   []message.Field
	metadata []metadataEntry
	reroute  bool
}

type metadataEntry struct {
	key   string
	value *structpb.Value
}

func (o *outputs) render(t *token) rendered {
	var r rendered
	for _, c := range o.claimHeaders {
		if value := claimText(lookupClaim(t.payload, c.path)); isHeaderValue(value) {
			r.fields = append(r.fields, message.Field{Name: c.name, Value: value, Vouched: true})
		}
	}
	r.reroute = o.clearRouteCache && (len(r.fields) > 0 || o.payloadKey != "")
	if o.payloadHeader != "" {
		payload := strings.Clone(t.encodedPayload)
		if o.padPayload {
			payload += strings.Repeat("=", -len(payload)&3)
		}
		r.fields = append(r.fields, message.Field{Name: o.payloadHeader, Value: payload, Vouched: true})
	}
	if o.headerKey != "" {
		r.metadata = append(r.metadata, metadataEntry{o.headerKey, structpb.NewStructValue(t.header)})
	}
	if o.payloadKey != "" {
		r.metadata = append(r.metadata, metadataEntry{o.payloadKey, structpb.NewStructValue(o.normalise(t.payload))})
	}
	return r
}

// unverified returns what may be passed on of a token that failed: its headers, which
// nobody vouches for, and no metadata, which later filters would trust.
func (o *outputs) unverified(t *token) rendered {
	r := o.render(t)
	r.metadata = nil
	for i := range r.fields {
		r.fields[i].Vouched = false
	}
	return r
}

// apply replaces what an earlier token put under the same names, so that an upstream never
// has to choose between two identities.
func (r rendered) apply(req *message.Request) {
	for _, field := range r.fields {
		req.Header.Del(field.Name)
	}
	for _, field := range r.fields {
		req.Header.AddField(field)
	}
	for _, entry := range r.metadata {
		req.Info.SetMetadata(metadataNamespace, entry.key, entry.value)
	}
}

func (o *outputs) recordFailure(req *message.Request, why status) {
	if o.failureKey == "" {
		return
	}
	req.Info.SetMetadata(metadataNamespace, o.failureKey, structpb.NewStructValue(&structpb.Struct{
		Fields: map[string]*structpb.Value{
			"code":    structpb.NewNumberValue(float64(why)),
			"message": structpb.NewStringValue(why.String()),
		},
	}))
}

func (o *outputs) normalise(payload *structpb.Struct) *structpb.Struct {
	if len(o.spaceDelimitedClaims) == 0 {
		return payload
	}
	claims := maps.Clone(payload.GetFields())
	for _, name := range o.spaceDelimitedClaims {
		var words []*structpb.Value
		for word := range strings.FieldsFuncSeq(claims[name].GetStringValue(), func(c rune) bool { return c == ' ' }) {
			words = append(words, structpb.NewStringValue(word))
		}
		if len(words) > 0 {
			claims[name] = structpb.NewListValue(&structpb.ListValue{Values: words})
		}
	}
	return &structpb.Struct{Fields: claims}
}

func lookupClaim(object *structpb.Struct, path []string) (value *structpb.Value) {
	for _, name := range path {
		value = object.GetFields()[name]
		object = value.GetStructValue()
	}
	return value
}

// claimText is empty for a claim that is absent or null.
func claimText(claim *structpb.Value) string {
	switch kind := claim.GetKind().(type) {
	case *structpb.Value_StringValue:
		return kind.StringValue
	case *structpb.Value_BoolValue:
		return strconv.FormatBool(kind.BoolValue)
	case *structpb.Value_NumberValue:
		if n := kind.NumberValue; n >= 0 && n < math.MaxUint64 && n == math.Trunc(n) {
			return strconv.FormatUint(uint64(n), 10)
		}
		return strconv.FormatFloat(kind.NumberValue, 'f', 6, 64)
	case *structpb.Value_StructValue, *structpb.Value_ListValue:
		// protojson's spacing varies from build to build.
		var text bytes.Buffer
		encoder := json.NewEncoder(&text)
		encoder.SetEscapeHTML(false)
		if encoder.Encode(claim.AsInterface()) == nil {
			return base64.StdEncoding.EncodeToString(bytes.TrimSpace(text.Bytes()))
		}
	}
	return ""
}

// isHeaderValue also refuses outer white space, since an upstream would read "admin " as "admin".
func isHeaderValue(value string) bool {
	return value != "" && httpguts.ValidHeaderFieldValue(value) && value == strings.Trim(value, " \t")
}
