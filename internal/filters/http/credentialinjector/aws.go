package credentialinjector

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	sigv4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"

	"github.com/sendling/sendling/internal/message"
)

const (
	dateHeader           = "x-amz-date"
	sessionHeader header = "x-amz-security-token"
)

// awsForm signs by AWS Signature Version 4.
type awsForm struct{ region, service string }

// isS3 reports whether the service has S3's rules for paths and payloads.
func (f *awsForm) isS3() bool {
	switch f.service {
	case "s3", "s3express", "s3-object-lambda", "s3-outposts":
		return true
	}
	return false
}

func isPresigning(pair string) bool {
	switch strings.ToLower(nameOf(pair)) {
	case "x-amz-algorithm", "x-amz-credential", "x-amz-date", "x-amz-expires", "x-amz-signedheaders", "x-amz-signature", "x-amz-security-token":
		return true
	}
	return false
}

func (f *awsForm) place(req *message.Request) place {
	return takenIf(req.Header.Has(defaultHeader) || slices.ContainsFunc(parseTarget(req.Path).pairs, isPresigning))
}

// prepare takes the client's own signature off req, and leaves the payload's hash in a header.
func (f *awsForm) prepare(req *message.Request) (*message.Response, error) {
	t := parseTarget(req.Path)
	if _, err := url.PathUnescape(req.Path); err != nil || !strings.HasPrefix(t.path, "/") {
		return cannotSign(req, 400, `its target is not a well-formed path. Write a literal "%" as %25.`), nil
	}
	if slices.ContainsFunc(t.pairs, parameter("AWSAccessKeyId").names) {
		return cannotSign(req, 400, "its query has a Version 2 signature. Send it without one."), nil
	}
	if slices.ContainsFunc(t.pairs, isPresigning) {
		t.pairs = slices.DeleteFunc(t.pairs, isPresigning)
		req.Path = t.String()
	}
	for _, name := range [...]string{defaultHeader, dateHeader, string(sessionHeader)} {
		req.Header.Del(name)
	}
	return f.settlePayload(req)
}

func cannotSign(req *message.Request, status int, why string) *message.Response {
	return message.LocalReply(req, status, "The request cannot be signed for AWS: "+why, failureDetails)
}

func (f *awsForm) bind(secrets values) (injection, string) {
	// A signer caches its key by the access key's ID alone, so it must not outlive the secret.
	signer := sigv4.NewSigner(func(o *sigv4.SignerOptions) { o.DisableURIPathEscaping = f.isS3() })
	key := aws.Credentials{AccessKeyID: secrets[userPart], SecretAccessKey: secrets[mainPart], SessionToken: secrets[sessionPart]}
	return func(req *message.Request) {
		// Signing waits for the chain's end, so that it covers what later filters add.
		endpoint := req.Endpoint
		req.Endpoint = message.HandlerFunc(func(req *message.Request) (*message.Response, error) {
			if err := f.sign(req, signer, key); err != nil {
				return nil, err
			}
			return endpoint.RoundTrip(req)
		})
	}, ""
}

func (f *awsForm) sign(req *message.Request, signer *sigv4.Signer, key aws.Credentials) error {
	t := parseTarget(req.SentPath())
	// With no scheme the signer leaves the host's port alone, and with Opaque the path's encoding.
	signed := &http.Request{Method: req.Method, Host: req.Authority, Header: make(http.Header), URL: &url.URL{
		Opaque: "//host" + f.pathToSign(t.path),
		// net/url would drop a pair that has a semicolon.
		RawQuery: strings.ReplaceAll(strings.Join(t.pairs, "&"), ";", "%3B"),
	}}
	for _, field := range req.Header.Fields() {
		if strings.HasPrefix(field.Name, "x-amz") || field.Name == "content-type" || field.Name == "content-md5" {
			signed.Header.Add(field.Name, field.Value)
		}
	}
	if err := signer.SignHTTP(context.Background(), key, signed, req.Header.Get(payloadHeader), f.service, f.region, time.Now()); err != nil {
		return fmt.Errorf("signing for AWS: %w", err)
	}
	req.Header.Set(dateHeader, signed.Header.Get(dateHeader))
	header(defaultHeader).set(req, signed.Header.Get(defaultHeader))
	if key.SessionToken != "" {
		sessionHeader.set(req, key.SessionToken)
	}
	return nil
}

// pathToSign returns the path as the service will see it. The signer encodes it again, except for S3.
func (f *awsForm) pathToSign(sent string) string {
	if f.isS3() {
		key, _ := url.PathUnescape(sent) // prepare has refused what is malformed.
		return strings.ReplaceAll(escape(key), "%2F", "/")
	}
	clean := path.Clean(sent)
	if clean != "/" && strings.HasSuffix(sent, "/") {
		clean += "/"
	}
	return clean
}
