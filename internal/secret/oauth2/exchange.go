package oauth2

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	xoauth2 "golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/sendling/sendling/internal/fetch"
	"github.com/sendling/sendling/internal/message"
)

// stage is how far a call got.
type stage uint8

const (
	noReply stage = iota
	badStatus
	badToken
)

// Failure is why a token endpoint gave no token.
type Failure struct {
	// Err is our own, because the library's errors quote the reply.
	Err   error
	stage stage
}

// Grant is a request for a token. A grant_type among its parameters takes the place of client_credentials.
type Grant struct {
	clientcredentials.Config
	// RawBasic leaves out the form encoding of the client's ID and secret in a Basic header.
	RawBasic bool
}

// Exchange asks endpoint for a token.
func Exchange(ctx context.Context, endpoint fetch.Endpoint, clusters fetch.Clusters, grant Grant) (*xoauth2.Token, *Failure) {
	call := &call{endpoint: endpoint, clusters: clusters, grant: grant}
	token, err := grant.Token(context.WithValue(ctx, xoauth2.HTTPClient, &http.Client{Transport: call}))
	switch {
	case call.err != nil:
		return nil, &Failure{call.err, noReply}
	case call.reply.Status != http.StatusOK:
		return nil, &Failure{fmt.Errorf("the token endpoint answered with status %d%s", call.reply.Status, errorCode(err, grant)), badStatus}
	case err != nil:
		return nil, &Failure{fmt.Errorf("the token endpoint answered with status 200%s, but not with JSON that holds an access_token",
			errorCode(err, grant)), badToken}
	}
	return token, nil
}

// errorCode gives the reply's OAuth error if it looks like one, and not like an echo of a secret.
func errorCode(err error, grant Grant) string {
	const longestCode = 40
	refusal, ok := errors.AsType[*xoauth2.RetrieveError](err)
	if !ok {
		return ""
	}
	code := refusal.ErrorCode
	secrets := []string{grant.ClientSecret, grant.EndpointParams.Get("code"), grant.EndpointParams.Get("refresh_token")}
	if code == "" || len(code) > longestCode || strings.Trim(code, "abcdefghijklmnopqrstuvwxyz_") != "" ||
		slices.ContainsFunc(secrets, func(secret string) bool { return secret != "" && strings.Contains(code, secret) }) {
		return ""
	}
	return " and error " + code
}

// call carries one of the library's requests through the cluster, and keeps the outcome.
type call struct {
	endpoint fetch.Endpoint
	clusters fetch.Clusters
	grant    Grant
	reply    fetch.Reply
	err      error
}

// RoundTrip hands the library no headers: without Location it follows no redirect, and
// without Content-Type it reads JSON, however the endpoint labelled that.
func (c *call) RoundTrip(req *http.Request) (*http.Response, error) {
	defer req.Body.Close()
	if c.grant.RawBasic {
		req = req.Clone(req.Context())
		req.SetBasicAuth(c.grant.ClientID, c.grant.ClientSecret)
	}
	header := []message.Field{
		{Name: "content-type", Value: req.Header.Get("Content-Type")},
		{Name: "accept", Value: "application/json"},
	}
	if basic := req.Header.Get("Authorization"); basic != "" {
		header = append(header, message.Field{Name: "authorization", Value: basic, Secrecy: message.Credential})
	}
	var form []byte
	if form, c.err = io.ReadAll(req.Body); c.err == nil {
		c.reply, c.err = c.endpoint.Call(req.Context(), c.clusters, req.Method, header, form)
	}
	if c.err != nil {
		return nil, c.err
	}
	return &http.Response{StatusCode: c.reply.Status, Body: io.NopCloser(bytes.NewReader(c.reply.Body))}, nil
}
