package jwtauthn

import (
	"cmp"
	"crypto/ed25519"
	"encoding/base64"
	"math"
	"strings"

	"github.com/golang-jwt/jwt/v5"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/jwks"
)

// maxJSONDepth bounds the stack that an unauthenticated client can make the parser use.
const maxJSONDepth = 200

// token is a parsed JWT. Nothing in it is to be trusted until its signature is verified.
type token struct {
	*head
	payload *structpb.Struct
	// signed is the text that the signature covers, and encodedPayload the second part of that.
	signed, encodedPayload string
	signature              []byte

	issuer, subject string
	// audiences are in canonical form.
	audiences []string
	// The times are Unix seconds, or zero if absent.
	notBefore, expires float64
}

// head is a token's parsed header. It is never changed, so the tokens of one key can share it.
type head struct {
	encoded string
	header  *structpb.Struct
	method  jwt.SigningMethod
	kid     string
}

func parseToken(text string) (*token, status) { return parseTokenAfter(nil, text) }

// parseTokenAfter reuses last, which may be nil, if text has that header. It finds faults in
// the order that Envoy does, which golang-jwt's parser cannot tell apart.
func parseTokenAfter(last *head, text string) (*token, status) {
	header, rest, _ := strings.Cut(text, ".")
	payload, signature, _ := strings.Cut(rest, ".")
	if header == "" || payload == "" || signature == "" || strings.Contains(signature, ".") {
		return nil, statusBadFormat
	}
	t := &token{head: last, signed: text[:len(header)+1+len(payload)], encodedPayload: payload}
	if last == nil || last.encoded != header {
		t.head = &head{encoded: strings.Clone(header)}
		if fault := t.parseHeader(header); fault != statusOK {
			return nil, fault
		}
	}
	if fault := t.parsePayload(payload); fault != statusOK {
		return nil, fault
	}
	var ok bool
	if t.signature, ok = decodeSegment(signature); !ok {
		return nil, statusSignatureBadBase64
	}
	return t, statusOK
}

func (t *token) parseHeader(segment string) (fault status) {
	if t.header, fault = decodeObject(segment, statusHeaderBadBase64, statusHeaderBadJSON); fault != statusOK {
		return fault
	}
	alg, ok := t.header.GetFields()["alg"].GetKind().(*structpb.Value_StringValue)
	if !ok {
		return statusBadAlg
	}
	if t.method = jwt.GetSigningMethod(alg.StringValue); t.method == nil || t.method == jwt.SigningMethodNone {
		return statusUnsupportedAlg
	}
	return readString(t.header.GetFields()["kid"], &t.kid, statusBadKid)
}

func (t *token) parsePayload(segment string) (fault status) {
	if t.payload, fault = decodeObject(segment, statusPayloadBadBase64, statusPayloadBadJSON); fault != statusOK {
		return fault
	}
	claims := t.payload.GetFields()
	return cmp.Or(
		readString(claims["iss"], &t.issuer, statusBadIss),
		readString(claims["sub"], &t.subject, statusBadSub),
		readTime(claims["iat"], new(float64), statusIatNotInteger, statusIatOutOfRange),
		readTime(claims["nbf"], &t.notBefore, statusNbfNotInteger, statusNbfOutOfRange),
		readTime(claims["exp"], &t.expires, statusExpNotInteger, statusExpOutOfRange),
		readString(claims["jti"], new(string), statusBadJti),
		t.readAudiences(claims["aud"]),
	)
}

func decodeSegment(segment string) ([]byte, bool) {
	encoding := base64.RawURLEncoding
	if strings.HasSuffix(segment, "=") {
		encoding = base64.URLEncoding
	}
	data, err := encoding.Strict().DecodeString(segment)
	// The decoder skips line breaks, which must not reach forward_payload_header.
	return data, err == nil && !strings.Contains(segment, "\r") && !strings.Contains(segment, "\n")
}

// decodeObject refuses a repeated name, which the upstream might read differently.
func decodeObject(segment string, badBase64, badJSON status) (*structpb.Struct, status) {
	data, ok := decodeSegment(segment)
	if !ok {
		return nil, badBase64
	}
	object := new(structpb.Struct)
	if (protojson.UnmarshalOptions{RecursionLimit: maxJSONDepth}).Unmarshal(data, object) != nil {
		return nil, badJSON
	}
	return object, statusOK
}

func readString(value *structpb.Value, into *string, wrongType status) status {
	if _, ok := value.GetKind().(*structpb.Value_StringValue); !ok && value != nil {
		return wrongType
	}
	*into = value.GetStringValue()
	return statusOK
}

func readTime(value *structpb.Value, into *float64, wrongType, outOfRange status) status {
	if _, ok := value.GetKind().(*structpb.Value_NumberValue); !ok && value != nil {
		return wrongType
	}
	if *into = value.GetNumberValue(); *into < 0 || *into >= math.MaxUint64 {
		return outOfRange
	}
	return statusOK
}

func (t *token) readAudiences(value *structpb.Value) status {
	var members []*structpb.Value
	if list := value.GetListValue(); list != nil {
		members = list.GetValues()
	} else if value != nil {
		members = []*structpb.Value{value}
	}
	for _, member := range members {
		var audience string
		if fault := readString(member, &audience, statusBadAud); fault != statusOK {
			return fault
		}
		t.audiences = append(t.audiences, canonicalAudience(audience))
	}
	return statusOK
}

// canonicalAudience drops what Envoy leaves out when it compares audiences.
func canonicalAudience(audience string) string {
	bare, found := strings.CutPrefix(audience, "http://")
	if !found {
		bare = strings.TrimPrefix(audience, "https://")
	}
	return strings.TrimSuffix(bare, "/")
}

// verifySignature takes nil for a provider that has no keys in hand.
func (t *token) verifySignature(keys *jwks.Set) status {
	if keys == nil {
		return statusNoKeys
	}
	verdict := statusNoMatchingKey
	for key := range keys.Candidates(t.method.Alg(), t.kid) {
		if t.method == jwt.SigningMethodEdDSA && len(t.signature) != ed25519.SignatureSize {
			return statusEd25519WrongLength
		}
		if t.method.Verify(t.signed, t.signature, key) == nil {
			return statusOK
		}
		verdict = statusVerificationFailed
	}
	return verdict
}
