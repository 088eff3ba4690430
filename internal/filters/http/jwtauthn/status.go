package jwtauthn

// status is the verdict on a token. Its number and its text are Envoy's: one is seen in
// failed_status_in_metadata, the other in replies.
type status uint8

const (
	statusOK status = iota
	statusMissing
	statusNotYetValid
	statusExpired
	statusBadFormat
	statusHeaderBadBase64
	statusHeaderBadJSON
	statusBadAlg
	statusUnsupportedAlg
	statusBadKid
	statusPayloadBadBase64
	statusPayloadBadJSON
	statusBadIss
	statusBadSub
	statusIatNotInteger
	statusIatOutOfRange
	statusNbfNotInteger
	statusNbfOutOfRange
	statusExpNotInteger
	statusExpOutOfRange
	statusBadJti
	statusBadAud
	statusSignatureBadBase64
	statusEd25519WrongLength
	statusUnknownIssuer
	statusAudienceNotAllowed
	statusVerificationFailed
	statusTooManyTokens

	statusNoMatchingKey status = 32
	statusNoKeys        status = 40
)

var statusTexts = [...]string{
	statusOK:                 "OK",
	statusMissing:            "Jwt is missing",
	statusNotYetValid:        "Jwt not yet valid",
	statusExpired:            "Jwt is expired",
	statusBadFormat:          "Jwt is not in the form of Header.Payload.Signature with two dots and 3 sections",
	statusHeaderBadBase64:    "Jwt header is an invalid Base64url encoded",
	statusHeaderBadJSON:      "Jwt header is an invalid JSON",
	statusBadAlg:             "Jwt header [alg] field is required and must be a string",
	statusUnsupportedAlg:     "Jwt header [alg] is not supported",
	statusBadKid:             "Jwt header [kid] field is not a string",
	statusPayloadBadBase64:   "Jwt payload is an invalid Base64url encoded",
	statusPayloadBadJSON:     "Jwt payload is an invalid JSON",
	statusBadIss:             "Jwt payload [iss] field is not a string",
	statusBadSub:             "Jwt payload [sub] field is not a string",
	statusIatNotInteger:      "Jwt payload [iat] field is not an integer",
	statusIatOutOfRange:      "Jwt payload [iat] field is not a positive 64 bit integer",
	statusNbfNotInteger:      "Jwt payload [nbf] field is not an integer",
	statusNbfOutOfRange:      "Jwt payload [nbf] field is not a positive 64 bit integer",
	statusExpNotInteger:      "Jwt payload [exp] field is not an integer",
	statusExpOutOfRange:      "Jwt payload [exp] field is not a positive 64 bit integer",
	statusBadJti:             "Jwt payload [jti] field is not a string",
	statusBadAud:             "Jwt payload [aud] field is not a string or string list",
	statusSignatureBadBase64: "Jwt signature is an invalid Base64url encoded",
	statusEd25519WrongLength: "Jwt ED25519 signature is wrong length",
	statusUnknownIssuer:      "Jwt issuer is not configured",
	statusAudienceNotAllowed: "Audiences in Jwt are not allowed",
	statusVerificationFailed: "Jwt verification fails",
	statusTooManyTokens:      "Found multiple Jwt tokens",
	statusNoMatchingKey:      "Jwks doesn't have key to match kid or alg from Jwt",
	statusNoKeys:             "Jwks remote fetch is failed",
}

func (s status) String() string { return statusTexts[s] }
